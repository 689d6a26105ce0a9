"""Shared tensors, and groups of processes."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import minigrad as m
from minigrad import multiprocessing as mp
from minigrad import nn
from minigrad.utils.data import DataLoader, TensorDataset


def script(tmp_path, code):
    (tmp_path / "script.py").write_text(code)
    root = str(Path(m.__file__).parent.parent)
    return subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env={**os.environ, "PYTHONPATH": root},
        stdout=subprocess.PIPE,
        text=True,
    )


HOGWILD = """
import minigrad as m
from minigrad import multiprocessing as mp, nn

def train(rank, model, row, inbox, outbox):
    assert model[0].weight is model[1].weight and model[0].weight.is_shared()
    optimizer = m.optim.SGD(model.parameters(), lr=1)
    step = lambda: optimizer.minimize(model[0].weight.sum())
    step(), m.compile(step)()
    model[2](m.ones(2, 2))
    row += 10
    outbox.put(inbox.get().add_(1))
    inbox.get()

def mark(rank, flags):
    flags["done"][rank] = 1

if __name__ == "__main__":
    context = mp.get_context(METHOD)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = nn.init.zeros_(model[0].weight)
    row, inbox, outbox = model[0].weight.detach()[1], context.SimpleQueue(), context.Queue()
    args = model.share_memory(), row, inbox, outbox
    group = mp.start_processes(train, args, join=False, start_method=METHOD)
    inbox.put(late := m.zeros(()).share_memory_())
    outbox.get(timeout=60).add_(1)
    inbox.put(None)
    assert group.join()
    mp.spawn(mark, [flags := {"done": m.zeros(2)}], nprocs=2)
    print(model[1].weight.tolist(), model[2].num_batches_tracked.item(), late.item())
    print(flags["done"].tolist())
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_childs_updates_reach_the_parent(tmp_path, method):
    output, _ = script(tmp_path, HOGWILD.replace("METHOD", repr(method))).communicate(timeout=120)
    assert output == "[[-2.0, -2.0], [8.0, 8.0]] 1 2.0\n[1.0, 1.0]\n"


ORPHANS = """
import os, time, minigrad as m

def wait(rank, x):
    print(os.getpid(), flush=True)
    time.sleep(100)

if __name__ == "__main__":
    m.multiprocessing.spawn(wait, [m.ones(1000).share_memory_()])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_kill_leaves_no_child_and_no_file(tmp_path):
    parent = script(tmp_path, ORPHANS)
    maps = Path(f"/proc/{int(parent.stdout.readline())}/maps").read_text().splitlines()
    parent.kill()
    parent.communicate(timeout=30)  # the child holds the pipe too
    (shared,) = [line for line in maps if " rw-s " in line]
    assert shared.endswith("(deleted)")


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.mark.parametrize("has_memfd", [True, False])
def test_views_stay_tied_and_copies_are_private(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    x = m.arange(6, dtype=m.bfloat16)
    view = x.view(2, 3).t()[1:]
    assert not x.is_shared()
    assert view.share_memory_() is view
    assert x.is_shared()
    got, parameter = sent([view, nn.Parameter(x)])
    assert (type(parameter), parameter.requires_grad) == (nn.Parameter, True)
    got.zero_()
    copies = pickle.loads(pickle.dumps(x)), copy.deepcopy(x), x.clone(), sent(m.ones(1))
    for each in copies:
        assert not each.add_(1).is_shared()
    assert x.tolist() == parameter.tolist() == [0, 0, 0, 3, 0, 0]
    assert sent(m.zeros(0, 2).share_memory_()).shape == (0, 2)


def test_arrays_keep_the_memory_that_they_had():
    source = np.ones(2**18, np.float32)
    x, y = m.from_numpy(source), m.ones(2**18)
    lent = y.numpy()
    x.share_memory_().zero_(), y.share_memory_().zero_()
    m.zeros(2**18)  # which would get the block, had it been freed
    assert source.all()
    assert lent.all()


def test_a_compiled_function_follows_the_move():
    x = m.zeros(2)
    add = m.compile(lambda: x.add_(1), fullgraph=True)
    add(), add()
    twin = sent(x.share_memory_())
    add()
    assert twin.tolist() == [3, 3]


def test_a_shared_model_takes_the_gradients_of_a_private_one():
    shared = nn.Parameter(m.zeros(2)).share_memory_()
    optimizer, twin = m.optim.SGD([shared], lr=1), sent(shared)
    shared._grad = m.ones(2)
    optimizer.step()
    assert twin.tolist() == [-1, -1]


def test_a_model_takes_one_descriptor_until_it_is_dropped():
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(600))).share_memory().share_memory()
    assert len(os.listdir("/dev/fd")) == before + 1
    del model
    gc.collect()
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_workers_see_a_shared_tensor_change(method):
    x = m.zeros(2).share_memory_()
    options = dict(num_workers=1, persistent_workers=True, multiprocessing_context=method)
    loader = DataLoader(TensorDataset(x), 2, **options)
    for value in 0, 1:
        assert [batch.tolist() for (batch,) in loader] == [[value] * 2]
        x += 1


def fail(rank, how):
    how() if rank == 1 else time.sleep(100)


def raise_at_length():
    raise ValueError("long " * 100_000)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        (raise_at_length, mp.ProcessRaisedException, "ValueError: long"),
        (lambda: sys.exit(3), mp.ProcessExitedException, "exit code 3"),
        (lambda: signal.raise_signal(signal.SIGKILL), mp.ProcessExitedException, "SIGKILL"),
    ],
)
def test_a_failure_ends_the_group(how, kind, message):
    group = mp.start_processes(fail, [how], 3, join=False, start_method="fork")
    with pytest.raises(kind, match=message) as caught:
        group.join()
    assert pickle.loads(pickle.dumps(caught.value)).error_index == 1
    assert not any(process.is_alive() for process in group.processes)


def adam_with_shared_state(weight, dtype=m.float32):
    optimizer = m.optim.Adam([weight.share_memory_()], lr=0.1)
    state = {"step": m.zeros(1), "exp_avg": m.zeros(2, dtype=dtype), "exp_avg_sq": m.zeros(2)}
    optimizer.state[weight].update({name: x.share_memory_() for name, x in state.items()})
    return optimizer, state


def descend(optimizer):
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"][0].square().sum().backward()
    optimizer.step()


def test_copies_of_an_optimizer_count_in_a_step_that_the_script_has_shared():
    weight, reference = nn.Parameter(m.ones(2)), nn.Parameter(m.ones(2))
    (optimizer, state), alone = adam_with_shared_state(weight), m.optim.Adam([reference], lr=0.1)
    copies = [pickle.loads(ForkingPickler.dumps(optimizer)) for _ in range(2)]
    for each in [*copies, optimizer] * 2:
        descend(each)
        descend(alone)
    compiled = m.compile(lambda: descend(optimizer))
    with pytest.warns(m.EagerFallbackWarning, match="shared 'step'"):
        for _ in range(3):
            compiled()
            descend(alone)
    assert state["step"].tolist() == [9] and m.equal(weight, reference)
    alone.load_state_dict(optimizer.state_dict())
    descend(alone)
    assert (state["step"].item(), alone.state[reference]["step"].item()) == (9, 10)


def test_a_shared_moment_is_never_swapped_for_a_private_one():
    weight = nn.Parameter(m.ones(2))
    with pytest.raises(ValueError, match="can share 'exp_avg' only as"):
        descend(adam_with_shared_state(weight, m.float64)[0])
    assert weight.tolist() == [1, 1]
