"""DistributedDataParallel, the averaging beneath it, and DistributedSampler."""

import contextlib
import copy
import functools
import re
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from distributed import jobs

import minigrad
import minigrad.distributed as dist
from minigrad import lr, nn, optim, static
from minigrad._recording import live
from minigrad.distributed import _gradients
from minigrad.nn.parallel import DistributedDataParallel
from minigrad.utils.data import DistributedSampler

EXAMPLES = Path(__file__).parents[2] / "examples"
WAYS = ["eager", "compiled step", "compile around", "compile inside"]
TRAININGS = [(way, parts) for way in WAYS for parts in (1, 2)]
TRAININGS += [("minimize", 1), ("compiled minimize", 1), ("program", 1)]


def network(seed=0):
    minigrad.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)).double()


def batch(number):
    return minigrad.from_numpy(np.random.default_rng(number).standard_normal((12, 3)))


def share(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def loss_of(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def assert_same_grads(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            minigrad.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-12)


def counting_reductions():
    return mock.patch.object(_gradients, "reduced", wraps=_gradients.reduced)


def stepper(way, model, optimizer, loss_of=loss_of):
    """A function of a batch, and of whether that ends a step."""
    if way == "program":
        program = static.Program()
        with static.program_guard(program):
            optimizer.minimize(loss_of(model, static.data("x", [None, 3], "float64")))
        return lambda x, last: static.Executor("cpu").run(program, {"x": x})
    called = minigrad.compile(model) if way == "compile around" else model

    def step(x, last):
        if "minimize" in way:
            return optimizer.minimize(loss_of(called, x))
        loss_of(called, x).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()

    return minigrad.compile(step) if way.startswith("compiled") else step


def train(way, parts, alone=False):
    model = network(0 if alone else dist.get_rank())
    if not alone:
        model = minigrad.compile(model) if way == "compile inside" else model
        model = DistributedDataParallel(model)
    optimizer = optim.Adam(model.parameters(), lr=lr.CosineAnnealingDecay(0.05, T_max=20))
    step, rates = stepper(way, model, optimizer), []
    for update in range(20):
        for part, x in enumerate(batch(update).chunk(parts), 1):
            with contextlib.nullcontext() if alone or part == parts else model.no_sync():
                step(x if alone else share(x), part == parts)
        rates.append(optimizer.last_lr)
    if way.startswith("compiled"):
        assert step.trace_count == parts
    return weights(model), rates


def check_training():
    return {case: train(*case) for case in TRAININGS}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(network(seed) for seed in range(4))

    def forward(self, x, head):
        return self.heads[head](x)


def check_ranks_may_use_different_parameters():
    rank, size = dist.get_rank(), dist.get_world_size()
    for way in "eager", "compiled step", "minimize", "compiled minimize", "program":
        model, reference = DistributedDataParallel(Heads()), Heads()
        optimizer, plain = (optim.AdamW(each.parameters(), 0.1) for each in (model, reference))
        step = stepper(way, model, optimizer, lambda model, x: model(x, rank).square().mean())
        for x in batch(0), batch(1):
            step(x, True)
            plain.minimize(sum(reference(x, head).square().mean() for head in range(size)) / size)
        assert weights(model) == pytest.approx(weights(reference), abs=1e-9), way
        assert weights(model.module.heads[3]) == weights(network(3)), "it has decayed"


def check_a_gradient_that_control_flow_skips_on_all_ranks_stays_none():
    class Branches(Heads):
        def forward(self, x, first):
            return minigrad.cond(first, lambda: self.heads[0](x), lambda: self.heads[1](x))

    model = DistributedDataParallel(Branches())
    x = batch(0)
    step = minigrad.compile(lambda first: model(x, first).sum().backward())
    for first in True, dist.get_rank() == 0:
        model.zero_grad()
        step(minigrad.tensor(first))
        exist = [head[0].bias.grad is not None for head in model.module.heads]
        assert exist == [True, not on_all_ranks(first), False, False]


def on_all_ranks(flag):
    flags = [None] * dist.get_world_size()
    dist.all_gather_object(flags, flag)
    return all(flags)


def check_each_pass_averages_once():
    for wrap in lambda model: model, minigrad.compile:
        count_averages(wrap(DistributedDataParallel(network())), network())


def count_averages(model, reference):
    with counting_reductions() as reduced:
        losses = [loss_of(model, share(batch(i))) for i in range(3)]
        with model.no_sync():
            local = loss_of(model, share(batch(3)))
        local.backward()
        assert reduced.call_count == 0
        (losses[0] + losses[1]).backward()
        losses[2].backward(retain_graph=True)
        minigrad.autograd.backward([losses[2]])
        assert reduced.call_count == 3
        sum(loss_of(reference, batch(i)) for i in (0, 1, 2, 2, 3)).backward()
        assert_same_grads(model, reference)

        loss_of(model.module, batch(0)).backward()
        minigrad.autograd.grad(loss_of(model, batch(0)), list(model.parameters()))
        loss_of(reference, batch(0)).backward()
        assert reduced.call_count == 3


def check_a_loss_that_bypasses_the_result_is_averaged():
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            self.loss = loss_of(self.network, x)

    def step(model, x):
        model(x)
        model.module.loss.backward()

    reference = network()
    loss_of(reference, batch(0)).backward()
    for run in step, minigrad.compile(step):
        model = copy.deepcopy(DistributedDataParallel(Keeps()))
        run(model, share(batch(0)))
        assert_same_grads(model, reference)


def check_a_gradient_penalty_with_a_pass_of_its_own_is_averaged():
    def step(model, x, early):
        model.zero_grad()
        y = model(x := x.clone().requires_grad_())
        if not early:
            y.mean().backward(retain_graph=True)
        (slope,) = minigrad.autograd.grad(y.sum(), x, create_graph=True)
        if early:
            loss_of(model, x).backward()
        slope.square().mean().backward()

    for early in False, True:
        step(reference := network(), batch(0), early)
        for run in step, minigrad.compile(step):
            model = DistributedDataParallel(network())
            for _ in range(3):
                run(model, share(batch(0)), early)
                assert_same_grads(model, reference)


def check_one_rank_may_go_backward_through_the_bare_module():
    for way in WAYS[:3]:
        model = DistributedDataParallel(network())
        stepper(way, model, optim.SGD(model.parameters(), lr=0.1))(share(batch(0)), True)
        with counting_reductions() as reduced:
            loss_of(model.module, batch(0)).backward()
        assert reduced.call_count == 0


def check_ranks_may_differ_in_what_they_replay():
    def train(wrap):
        minigrad.manual_seed(0)
        model, rank = DistributedDataParallel(network()), dist.get_rank()
        optimizer, log = optim.SGD(model.parameters(), lr=0.1), []

        @wrap
        def step(x, logs):
            optimizer.zero_grad()
            (loss := loss_of(model, x)).backward()
            dist.all_reduce(total := loss.detach().clone())
            log.append(total.item() if logs else None)
            optimizer.step()

        for index in range(14):  # rank 0 runs eagerly at times, and the others have free sizes
            x = batch(index)
            step(x[: 2 + index % 3] if rank else x, rank == 0 and index % 2 == 0)
        return model.state_dict()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", minigrad.EagerFallbackWarning)
        minigrad.testing.assert_close(train(minigrad.compile), train(lambda f: f))


def check_the_weights_of_ranks():
    rank, size = dist.get_rank(), dist.get_world_size()
    dtypes = minigrad.float16, minigrad.float32, minigrad.float64
    parameters = [nn.Parameter(minigrad.zeros(2, dtype=dtype)) for dtype in dtypes]
    frozen, weight = nn.Parameter(minigrad.zeros(1), requires_grad=False), [0]

    def step(value):
        for parameter in parameters:
            parameter.grad = value.to(parameter.dtype)
        _gradients.average([*parameters, frozen], live.live(lambda: weight[0]))
        return [parameter.grad for parameter in parameters]

    compiled = minigrad.compile(step)
    for run in step, compiled:
        for shares in [2, 3, 4], [5, 2, 2], [2, 0, 6]:
            weight[0] = shares[rank]
            value = 20000.0 * (rank + 1) if weight[0] else float("nan")  # sums overflow float16
            mean = np.average([20000, 40000, 60000][:size], weights=shares[:size])
            for grad, dtype in zip(run(minigrad.full((2,), value)), dtypes, strict=True):
                assert grad.dtype is dtype
                assert grad.tolist() == pytest.approx([mean] * 2, rel=minigrad.finfo(dtype).eps)
    assert compiled.trace_count == (2 if rank == 1 else 1)
    assert frozen.grad is None
    with counting_reductions() as reduced:
        _gradients.average(parameters, 0)
    assert reduced.call_count == 2
    assert [parameter.grad.tolist() for parameter in parameters] == [[0, 0]] * 3


def check_a_gradient_keeps_the_layout_of_its_parameter():
    for way in "eager", "compiled step", "program":
        layer = nn.Conv2d(3, 2, 2).double().to(memory_format=minigrad.channels_last)
        model, before = DistributedDataParallel(layer), layer.weight.tolist()
        optimizer = optim.SGD(model.parameters(), 0.1)
        step = stepper(way, model, optimizer, lambda model, x: model(x.view(-1, 3, 2, 2)).sum())
        step(batch(0), False)
        if way == "program":
            assert layer.weight.tolist() != before
        else:
            assert layer.weight.grad.stride() == layer.weight.stride()


def check_an_overflow_on_one_rank_skips_the_update_on_all():
    def step(model, optimizer, scaler, x):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()

    for run in step, minigrad.compile(step):
        model, scaler = DistributedDataParallel(network()), minigrad.GradScaler("cpu", 8.0)
        optimizer = optim.SGD(model.parameters(), lr.PiecewiseDecay([1], [0.1, 0.01]))
        run(model, optimizer, scaler, batch(0) * (1e308 if dist.get_rank() == 0 else 1))
        assert weights(model) == weights(network())
        assert (scaler.get_scale(), optimizer.num_updates) == (4, 0)
        run(model, optimizer, scaler, batch(0))
        assert optimizer.last_lr == 0.1


def check_buffers_follow_rank_0():
    def normalized():
        return nn.Sequential(nn.BatchNorm1d(3), network()).double()

    reference = normalized()
    reference(batch(0))
    for way in "eager", "compiled step", "program":
        for broadcasts in True, False:
            model = DistributedDataParallel(normalized(), broadcast_buffers=broadcasts)
            stepper(way, model, optim.SGD(model.parameters(), 0.1))(batch(dist.get_rank()), True)
            follows = model.module[0].running_mean.allclose(reference[0].running_mean)
            assert follows == (broadcasts or dist.get_rank() == 0)
    model = DistributedDataParallel(normalized()).eval()  # now backward needs the buffers
    for loss in [loss_of(model, batch(i)) for i in range(2)]:
        loss.backward()
    assert list(model.state_dict()) == [f"module.{key}" for key in reference.state_dict()]


def check_a_test_program_sends_nothing():
    program = static.Program()
    with static.program_guard(program):
        model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(3), network()).double())
        loss = loss_of(model, static.data("x", [None, 3], "float64"))
        optim.SGD(model.parameters(), 0.1).minimize(loss)
    if dist.get_rank() == 0:
        (value,) = static.Executor("cpu").run(program.clone(for_test=True), {"x": batch(0)}, [loss])
        assert value == pytest.approx(loss_of(model.eval(), batch(0)).item())


def check_ranks_that_freeze_different_layers_raise():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double())
    model.module[dist.get_rank() % 2].requires_grad_(False)
    refusal = pytest.raises(RuntimeError, match=r"frozen parameters \[2, 3\]")
    with refusal if dist.get_world_size() > 1 else contextlib.nullcontext():
        model(batch(0)).sum().backward()


def check_refusals():
    refused = functools.partial(pytest.raises, minigrad.TraceError)
    model = DistributedDataParallel(network())
    with static.program_guard(static.Program()):
        x = static.data("x", [None, 3], "float64")
        with refused(match=r"test_parallel.py:\d+.*no_sync"), model.no_sync():
            model(x)
        with refused(match=r"test_parallel.py:\d+.*append_backward"):
            static.append_backward(loss_of(model, x))
    branches = minigrad.compile(
        lambda x: minigrad.cond(x.sum() > 0, lambda: model(x), lambda: x), fullgraph=True
    )
    with refused(match=r"test_parallel.py:\d+.*data-parallel"):
        branches(batch(0))
    with pytest.raises(ValueError, match="one device"):
        DistributedDataParallel(network(), device_ids=[0, 1])
    with pytest.raises(ValueError, match="weight -1"):
        _gradients.average(model.parameters(), -1)
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match=r"\(1, 2\).* for rank 0, but .*\(2, 2\).* rank 1"):
            DistributedDataParallel(nn.Linear(2, 1 + dist.get_rank()))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", jobs.checks_in(globals()))
def test_on_each_rank(name, ranks):
    assert len(jobs.results(__file__, ranks, name)) == ranks


@pytest.mark.parametrize(("way", "parts"), TRAININGS)
def test_any_number_of_ranks_trains_as_one_process(way, parts):
    expected, rates = train("eager", parts, alone=True)
    assert expected != weights(network())
    for ranks in 1, 2, 3:
        results = [each[way, parts] for each in jobs.results(__file__, ranks, "check_training")]
        assert results == [results[0]] * ranks
        assert results[0][0] == pytest.approx(expected, rel=0, abs=1e-9)
        assert results[0][1] == rates


TORCHRUN_SCRIPT = """
import os
import minigrad as torch
import minigrad.distributed as dist
from minigrad.nn.parallel import DistributedDataParallel as DDP
from minigrad.utils.data.distributed import DistributedSampler

rank, local_rank, size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
dist.init_process_group(backend="nccl", rank=rank, world_size=size)
model = DDP(torch.nn.Linear(1, 1), device_ids=[local_rank], find_unused_parameters=True)
data = torch.arange(8.0).view(8, 1)
batches = torch.utils.data.DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
for i, x in enumerate(batches):
    model.require_backward_grad_sync = i == len(batches) - 1
    model(x).sum().backward()
if rank == 0:
    print(model.module.weight.grad.item())
dist.destroy_process_group()
"""


def test_a_script_for_torchrun_runs():
    done = jobs.run(2, "-c", TORCHRUN_SCRIPT)
    assert (done.returncode, done.stdout) == (0, f"{sum(range(8)) / 2}\n"), done.stderr


def test_the_example_learns_the_sample():
    done = jobs.run(2, "-W", "error", EXAMPLES / "mnist_mpi.py", "--mode=compile", "--epochs=1")
    assert done.returncode == 0, done.stderr
    (accuracy,) = re.findall(r"test accuracy: ([\d.]+)%", done.stdout)
    assert float(accuracy) >= 85


@pytest.mark.parametrize(
    ("size", "drop_last", "shares"),
    [
        (7, False, [[0, 3, 6], [1, 4, 0], [2, 5, 1]]),
        (7, True, [[0, 3], [1, 4], [2, 5]]),
        (1, False, [[0], [0], [0]]),
        (2, True, [[], [], []]),
        (0, False, [[], [], []]),
    ],
)
def test_the_sampler_deals_equal_shares(size, drop_last, shares):
    samplers = [DistributedSampler(range(size), 3, i, False, 0, drop_last) for i in range(3)]
    assert [list(sampler) for sampler in samplers] == shares
    assert len(samplers[0]) == len(shares[0])


def test_the_ranks_agree_on_each_shuffle():
    samplers, orders = [DistributedSampler(range(30), 2, rank) for rank in (0, 1)], []
    for epoch in 0, 1, 0:
        for sampler in samplers:
            sampler.set_epoch(epoch)
        orders.append([*samplers[0], *samplers[1]])
        assert sorted(orders[-1]) == list(range(30))
    assert orders[0] == orders[2] != orders[1]


def test_what_needs_a_group_says_so():
    for make in DistributedSampler, DistributedDataParallel:
        with pytest.raises(ValueError, match="init_process_group"):
            make(network())
    with pytest.raises(ValueError, match="no rank 2 among 2"):
        DistributedSampler(range(4), 2, 2)


if __name__ == "__main__":
    jobs.serve(globals())
