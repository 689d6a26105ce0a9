"""The profiler sees every kernel of both modes, and adds up and writes what it saw."""

import gzip
import json
import subprocess
import sys
import threading

import pytest
from static.agreement import in_mode

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.profiler import (
    ProfilerActivity,
    profile,
    record_function,
    schedule,
    tensorboard_trace_handler,
)


def by_name(taken):
    return {row.key: row for row in taken.key_averages()}


@pytest.mark.parametrize("mode", ["eager", "compile", "executor"])
def test_kernels_are_counted_with_their_arithmetic(mode):
    weight, filters, x = mg.ones(5, 7), mg.ones(4, 2, 3, 3), mg.ones(3, 2, 5, 5)
    run = in_mode(mode, lambda x: (x @ weight, F.conv2d(x, filters)))
    run(x)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as taken:
        run(x), run(x)
    run(x)
    rows = by_name(taken)
    assert (rows["matmul"].count, rows["matmul"].flops) == (2, 2 * 2 * 30 * 5 * 7)
    assert (rows["conv2d"].count, rows["conv2d"].flops) == (2, 2 * 2 * 108 * 18)
    assert "conv2d (3, 2, 5, 5) (4, 2, 3, 3)" in taken.key_averages(True).table()


def test_a_fused_kernel_names_its_steps():
    with profile() as taken:
        mg.compile(lambda x: (x * x).exp())(mg.ones(10))
    assert by_name(taken)["fused(mul exp)"].flops == 20


def test_a_block_owns_the_time_that_no_kernel_took():
    x = mg.ones(3)
    with profile() as taken, record_function("step"):
        x + x, x * x
    rows = by_name(taken)
    kernels = rows["add"].cpu_time_total + rows["mul"].cpu_time_total
    assert rows["step"].self_cpu_time_total == pytest.approx(rows["step"].cpu_time_total - kernels)
    assert len(taken.key_averages().table(sort_by="count", row_limit=2).splitlines()) == 4


def test_the_chrome_trace_has_a_track_per_thread(tmp_path):
    x = mg.ones(3)
    with profile() as taken:
        x.exp()
        thread = threading.Thread(target=x.log)
        thread.start()
        thread.join()
    taken.export_chrome_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ph"], e["tid"]) for e in (first, second)] == [
        ("exp", "X", 0),
        ("log", "X", 1),
    ]
    assert second["ts"] >= first["ts"] + first["dur"]


def test_misuse_is_refused_and_an_error_ends_the_profile():
    with pytest.raises(RuntimeError, match="do not nest"), profile(), profile():
        pass
    with profile() as taken, pytest.raises(RuntimeError, match="after the `with` block"):
        taken.events()
    with pytest.raises(ValueError, match="cuda_time_total"):
        taken.key_averages().table("cuda_time_total")
    with pytest.raises(NotImplementedError, match="profile_memory"):
        profile(profile_memory=True)


def test_a_forked_child_starts_without_the_profile():
    script = """if True:
        import os
        import minigrad as mg
        from minigrad.profiler import profile

        x = mg.ones(3)
        with profile():
            x.exp()
            if os.fork():
                os.wait()
                os._exit(0)
            x.sin()
        with profile() as own:
            x.log()
        print([event.name for event in own.events()])
    """
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "['log']\n", child.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(wait=1, warmup=1, active=2), "0123012301"),
        (dict(wait=2, warmup=0, active=1, repeat=2, skip_first=1), "0003003000"),
        (dict(wait=2, warmup=1, active=1, skip_first=1, skip_first_wait=1), "0130013001"),
    ],
)
def test_a_schedule_gives_each_step_an_action(options, expected):
    assert "".join(str(schedule(**options)(step).value) for step in range(10)) == expected
    with pytest.raises(ValueError, match="`active` must be positive"):
        schedule(**{**options, "active": 0})


@pytest.mark.parametrize(("acc_events", "counts"), [(False, [5, 13, 10]), (True, [5, 18, 28])])
def test_each_cycle_is_handed_over_with_its_own_steps(acc_events, counts):
    seen, x = [], mg.ones(2, 2)

    def count(taken):
        seen.append({row.key: row.count for row in taken.key_averages()})

    plan = schedule(wait=1, warmup=1, active=2)
    with profile(schedule=plan, on_trace_ready=count, acc_events=acc_events) as taken:
        for step in range(11):
            for _ in range(step):
                x @ x
            taken.step()
    assert [each["matmul"] for each in seen] == counts
    assert seen[0]["ProfilerStep*"] == 2


@pytest.mark.parametrize("use_gzip", [False, True])
def test_the_handler_writes_a_file_for_each_cycle(tmp_path, use_gzip):
    handler = tensorboard_trace_handler(tmp_path / "log", "one", use_gzip)
    plan = schedule(wait=0, warmup=0, active=1, repeat=2)
    with profile(schedule=plan, on_trace_ready=handler) as taken:
        for _ in range(4):
            taken.step()
    read = gzip.decompress if use_gzip else bytes
    paths = sorted(tmp_path.glob("log/one.*.pt.trace.json*"))
    names = [json.loads(read(path.read_bytes()))["traceEvents"][0]["name"] for path in paths]
    assert names == ["ProfilerStep#0", "ProfilerStep#1"]
