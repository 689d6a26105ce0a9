"""Run the invalid calls that PyTorch's operator tests list, and expect its types of exception.

python opinfo_errors.py                 # every name in ops.txt
python opinfo_errors.py cat gather
"""

import sys
import warnings

import torch
from opinfo import OutOfScope, convert, listed_names, resolve
from torch.testing._internal.common_methods_invocations import op_db

import minigrad


def raised(fw, name, sample):
    args, kwargs = convert(fw, ((sample.input, *sample.args), sample.kwargs), [])
    try:
        resolve(fw, name)(*args, **kwargs)
    except Exception as error:
        return error
    return None


def problems(name):
    """For each invalid call, what minigrad does differently, or None."""
    for op in (op for op in op_db if op.name == name and op.error_inputs_func):
        for case in op.error_inputs("cpu"):
            try:
                want, got = (raised(fw, name, case.sample_input) for fw in (torch, minigrad))
            except OutOfScope:
                continue
            # The conversion gives each tensor memory of its own, which makes a few calls valid.
            if want is not None:
                same = isinstance(got, type(want)) and not isinstance(got, minigrad.TraceError)
                detail = f"got {got!r:.120}, PyTorch raises {want!r:.160}"
                yield None if same else f"{name}: {detail} <- {case.sample_input.summary():.300}"


def main():
    warnings.simplefilter("ignore")
    outcomes = [problem for name in sys.argv[1:] or listed_names() for problem in problems(name)]
    failures = [problem for problem in outcomes if problem]
    print(*failures, f"{len(outcomes) - len(failures)} of {len(outcomes)} agree", sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
