"""minigrad's commands."""

from __future__ import annotations

import argparse
import sys

_USAGE = """\
python -m minigrad check                  show what this installation has, and whether it trains
       python -m minigrad run SCRIPT [ARG ...]   run a PyTorch script on minigrad
       python -m minigrad run -m MODULE [ARG ...]"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m minigrad", _USAGE, __doc__)
    parser.add_argument("command", choices=["check", "run"])
    is_run = arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"])
    parser.parse_args(arguments[:1] if is_run else arguments)  # the rest belongs to the script
    if not is_run:
        from minigrad._check import check

        return 0 if check() else 1
    if not arguments[1:]:
        parser.error("run needs a script, or -m and a module")
    from minigrad._facade import run

    run(arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
