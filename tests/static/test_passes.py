"""What each pass does and leaves alone, as MINIGRAD_DEBUG=dump shows it; and what plans keep."""

import functools
import gc
import re

import pytest
from static.agreement import assert_same

import minigrad as mg
from minigrad import _C, static


@pytest.fixture
def dump(monkeypatch, capfd):
    """Plans a function. Gives the operations after each pass, and the bytes of the arena."""

    def plan(function, *arguments, options=""):
        monkeypatch.setenv("MINIGRAD_DEBUG", f"dump,poison,{options}")
        mg.manual_seed(0)
        expected = function(*[argument.clone() for argument in arguments])
        mg.manual_seed(0)
        assert_same(mg.compile(function)(*arguments), expected)
        text, stages = capfd.readouterr().err, {}
        for name, listing in re.findall(r"after (\w+):\n((?:  .*\n)*)", text):
            nodes = re.findall(r"^  (?:.*? = )?(\w+)\(.*?(?:\{(.*)\})?$", listing, re.MULTILINE)
            stages[name] = [steps or op for op, steps in nodes if op != "emit"]
        return stages | {"arena": int(re.search(r"an arena of (\d+) bytes", text)[1])}

    return plan


def matrix(size=4):
    return mg.arange(size * size).view(size, size) / size**2


def test_views_leave_no_operation(dump):
    assert dump(lambda x: x.T[1:].unsqueeze(0).sin(), matrix())["lowering"] == ["sin"]


def test_dead_code_goes_with_the_writes_that_nothing_reads(dump):
    def f(x):
        x.cos()[0].zero_()
        y = x.sin()
        total = y.sum()
        y.zero_()
        return total

    assert dump(f, matrix())["dce"] == ["sin", "sum"]


def test_checks_ticks_and_outside_writes_are_never_dead(dump):
    def f(x, index):
        x.gather(0, index)
        mg.rand(3)
        x.neg_()

    assert dump(f, matrix(), mg.tensor([[0]]))["dce"] == ["gather", "random_tick", "neg", "copy_"]


def test_a_needless_copy_goes(dump):
    def f(x):
        total = x[1:].clone().clone()[1].sum()
        x.neg_()
        return total

    assert dump(f, matrix())["elide"] == ["sum", "neg", "copy_"]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.clone(),
        lambda x: x.clone().neg_().sum() + x,
        lambda x: x.clone() + x.neg_(),
        lambda x: x[1:].copy_(x[:-1]).sum(),
        lambda x: x.T.contiguous().view(-1)[1].sin(),
        lambda x: x.double().sum(),
    ],
    ids=["result", "written", "source written", "overlap", "other layout", "other dtype"],
)
def test_a_copy_that_matters_stays(dump, f):
    assert "cast" in dump(f, matrix())["elide"]


def test_equal_operations_run_once(dump):
    assert dump(lambda x: x.sin().cos() * x.sin().cos(), matrix())["cse"] == ["sin", "cos", "mul"]


@pytest.mark.parametrize(
    ("f", "op"),
    [
        (lambda x: x.sin() + x.neg_().sin(), "sin"),
        (lambda x: x.sin()[0].neg_() * x.sin(), "sin"),
        (lambda x: x[0].sin() + x[1].sin(), "sin"),
        (lambda x: x.sin() + x.T.sin(), "sin"),
        (lambda x: mg.rand(4) - mg.rand(4), "uniform"),
        (lambda x: 1 / mg.full((), 0.0) > 1 / mg.full((), -0.0), "div"),
    ],
    ids=["input written", "result written", "offset", "strides", "draws", "sign of zero"],
)
def test_operations_that_only_look_equal_both_run(dump, f, op):
    assert dump(f, matrix())["cse"].count(op) == 2


@pytest.mark.parametrize("layer", [mg.nn.ReLU(inplace=True), mg.nn.ReLU6(inplace=True)])
def test_an_activation_in_place_is_one_step(dump, layer):
    stages = dump(lambda x: layer(x @ x).sum(), matrix())
    assert len(stages["hoist"]) == 3 and stages["hoist"][1].startswith("relu")


def test_a_result_that_is_replaced_and_then_changed_keeps_both_writes(dump):
    def f(x):
        y, z = x.sin(), x.cos()
        before = y.sum()
        y.copy_(z)
        z.neg_()
        return before + y * z

    assert "sin" in dump(f, matrix())["elide"]


@pytest.mark.parametrize("divide", [mg.fmod, mg.remainder, mg.floor_divide])
def test_only_integer_division_ends_a_group(dump, divide):
    def f(x):
        return divide(x + 1, x + 2) * 3

    assert len(dump(f, matrix())["fuse"]) == 1
    assert divide.__name__ in dump(f, mg.arange(4))["fuse"]


def test_equal_results_stay_two_tensors():
    a, b = mg.compile(lambda x: (x.sin(), x.sin()))(mg.ones(1))
    a.zero_()
    assert b.item() > 0


def test_small_constants_are_computed_once(dump):
    assert dump(lambda x: x * (mg.arange(4.0) + 1).sqrt(), matrix())["fold"] == ["mul"]


def test_a_constant_serves_both_folding_and_runs(dump):
    def f(x):
        ramp = mg.arange(4.0)
        return x * ramp + ramp.sin()

    assert dump(f, matrix())["fold"] == ["mul", "add"]


def test_large_written_and_outside_tensors_are_no_constants(dump):
    outside = mg.ones(4)
    assert "arange" in dump(lambda: mg.arange(10_000).sum())["fold"]
    assert "arange" in dump(lambda x: mg.arange(8.0)[:4].add_(x[0]).sum(), matrix())["fold"]
    assert "sin" in dump(lambda x: x * outside.sin(), matrix())["fold"]


def test_a_constant_result_is_fresh_at_each_call():
    f = mg.compile(lambda: mg.ones(1) + 1)
    f().zero_()
    assert f().item() == 2


def test_elementwise_operations_fuse_up_to_anything_else(dump):
    stages = dump(lambda x: ((x.sin() * x).tanh() @ x).exp().neg(), matrix())
    assert stages["fuse"] == ["sin mul tanh", "matmul", "exp neg"]


def test_a_fused_group_writes_straight_to_its_target(dump):
    assert dump(lambda x: x.add_(x.sin()), matrix())["fuse"] == ["sin add cast"]


def test_a_group_that_reads_its_target_elsewhere_does_not(dump):
    assert dump(lambda x: x.copy_(x.T.sin().cos()), matrix())["fuse"] == ["sin cos", "copy_"]


def test_fusion_does_not_repeat_work_under_a_broadcast(dump):
    assert dump(lambda x: x[0].sin().cos() + x, matrix())["fuse"] == ["sin cos", "add"]


def test_fusion_moves_nothing_across_a_check(dump):
    def f(x, index):
        y = x.sin()
        x.gather(0, index)
        return y.cos()

    assert dump(f, matrix(), mg.tensor([[0]]))["fuse"] == ["sin", "gather", "cos"]


def test_long_and_wide_groups_are_split(dump):
    stages = dump(lambda x: sum((x * float(i) for i in range(100)), x), matrix())
    steps = [len(kernel.split()) for kernel in stages["fuse"]]
    assert sum(steps) == 200 and 10 < max(steps) <= 48


def test_the_arena_reuses_dead_ranges(dump):
    def f(x):
        for _ in range(10):
            x = x.cumsum(1).sin()
        return x

    size = 32 * 32 * 4
    assert dump(f, matrix(32))["arena"] == 2 * size
    assert dump(f, matrix(32), options="no-reuse")["arena"] == 19 * size


def test_an_elementwise_result_overwrites_an_input_that_dies(dump):
    def arena(g):
        return dump(lambda x: g(x.softmax(1)).softmax(1), matrix(32))["arena"] // (32 * 32 * 4)

    assert (arena(mg.sin), arena(lambda y: y + y.T)) == (1, 2)


def test_the_parts_of_a_cat_are_made_in_its_result(dump):
    def arena(join):
        def f(x):
            return join(*[(x + i).softmax(1) for i in range(4)]).softmax(1)

        return dump(f, matrix(32))["arena"] // (32 * 32 * 4)

    assert arena(lambda *parts: mg.cat(parts)) == 5
    assert arena(lambda a, b, c, d: mg.cat([mg.stack([a, b]), mg.stack([c, d])])) == 5
    assert arena(lambda *parts: mg.cat(parts, 1)) >= 8  # the parts are no stretches of it


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: mg.cat([a, a, b.T, b, a[1:]]),
        lambda a, b: mg.cat([a, b]).sin() + mg.cat([b, a]).cos(),
        lambda a, b: mg.cat([a, b]).view(2, 4, 4).exp() * b.T,
        lambda a, b: mg.cat([a, b]).softmax(0)[:4].mm(a.sin()) + b,
        lambda a, b: mg.cat([a, b]).mul_(2)[:4].mm(a) + b,
        lambda a, b: mg.cat([a, b[:0], b]).mm(a.add_(1)),
        lambda a, b: mg.cat([a[0, :3] > 0.2, b[0] > 0.2, a.flatten() < 0.3]).cumsum(0),
    ],
)
def test_parts_that_lie_in_a_cat_keep_their_values(dump, join):
    def f(x):
        return join(x.softmax(0), x.softmax(1)).cumsum(0)

    assert "cat" in dump(f, matrix())["hoist"]


PASSES = [
    "dce",
    "elide",
    "cse",
    "fold",
    "narrow",
    "reorder",
    "pack",
    "layout",
    "images",
    "batch",
    "scatter",
    "loss",
    "fuse",
]
PASSES += ["block", "epilogue", "hoist"]


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_can_be_switched_off(dump, name):
    stages = {"lowering", *PASSES, "arena"}
    assert set(dump(mg.sin, matrix(), options=f"no-{name}")) == stages - {name}


@pytest.mark.parametrize("words", ["dumb", "poison,no-such", "no-", "dump poison"])
def test_a_bad_debug_word_is_an_error_that_changes_nothing(monkeypatch, words):
    x, f = mg.ones(1), mg.compile(lambda x: x.add_(1))
    monkeypatch.setenv("MINIGRAD_DEBUG", words)
    with pytest.raises(ValueError, match=f"MINIGRAD_DEBUG: .* got '{words.split(',')[-1]}'"):
        f(x)
    monkeypatch.delenv("MINIGRAD_DEBUG")
    assert f(x).item() == 2


def test_500_batch_sizes_keep_neither_500_plans_nor_their_arenas():
    main = static.Program()
    with static.program_guard(main):
        x = static.data("x", [None])
        y = (x[:, None] * mg.arange(1024.0) + mg.arange(x.shape[0])[:, None]).amax()
    gc.collect()
    live, cached = _C._memory_use()
    for size in range(1, 501):
        assert static.Executor().run(main, {"x": mg.ones(size)}, [y])[0] == 1022 + size
    (job,) = main._jobs.values()
    assert job.native.plan_count() == 64
    largest_arena = 500 * 1024 * 4
    assert _C._memory_use()[0] - live < largest_arena
    assert _C._memory_use()[1] - cached < 20 * largest_arena  # all of them would take 250 times


def test_plans_with_large_constants_are_bounded_in_bytes():
    main = static.Program()
    with static.program_guard(main):
        x = static.data("x", [None, 1])
        y = sum(x * mg.full((4096,), float(i)) for i in range(200))  # 3.2 MB of constants
    gc.collect()
    live = _C._memory_use()[0]
    for size in range(1, 31):
        static.Executor().run(main, {"x": mg.ones(size, 1)}, [y])
    assert _C._memory_use()[0] - live <= 64 << 20


def pooled(finish, **options):
    def f(x):
        x = x.detach().requires_grad_()
        hidden = (x - 0.4).relu()
        y, where = mg.nn.functional.max_pool2d(hidden, 3, 2, return_indices=True, **options)
        loss, other = finish(hidden, y, where)
        return {"y": y.detach(), "other": other.detach(), "grad": mg.autograd.grad(loss, x)[0]}

    return f


def images():
    x = (mg.arange(2 * 3 * 7 * 7, dtype=mg.float64) * 0.37).sin().view(2, 3, 7, 7)
    x[0, 0] = 0  # windows that ReLU flattens
    return x


@pytest.mark.parametrize("layout", [mg.contiguous_format, mg.channels_last], ids=str)
def test_relu_moves_behind_pooling_with_its_gradient(dump, layout):
    f = pooled(lambda hidden, y, where: (y.exp().sum(), y), padding=1)
    stages = dump(f, images().contiguous(layout))
    order = [op for op in stages["reorder"] if "relu" in op or "pool" in op]
    assert order == ["max_pool2d", "relu", "relu_backward", "max_pool2d_backward"]


@pytest.mark.parametrize(
    ("finish", "options"),
    [
        (lambda hidden, y, where: (y.sum(), where), {}),
        (lambda hidden, y, where: (y.sum(), hidden), {}),
        (lambda hidden, y, where: (y.sum() + hidden.sum(), y), {}),
        (lambda hidden, y, where: (y.sub_(0.5).sum(), y), {}),
        (lambda hidden, y, where: (y.sum(), y), {"dilation": 2}),
    ],
)
def test_relu_stays_where_the_move_would_show(dump, finish, options):
    stages = dump(pooled(finish, **options), images())
    assert stages["reorder"] == stages["narrow"]


def unrolled(steps):
    def f(x, weight, bias):
        leaves = weight.detach().requires_grad_(), bias.detach().requires_grad_()
        h = x[0]
        for t in range(steps):
            h = (mg.nn.functional.linear(h, *leaves) + x[t]).tanh()
        grads = mg.autograd.grad(h.square().sum(), leaves)
        return {"weight": grads[0], "bias": grads[1]}

    return f


def loop_inputs(batch=2):
    return [mg.randn(shape, dtype=mg.float64) for shape in ((8, batch, 6), (6, 6), (6,))]


def test_a_weight_in_a_loop_is_transposed_once_and_gets_one_product(dump):
    stages = dump(unrolled(8), *loop_inputs())
    counts = [
        [stages[s].count(op) for op in ("matmul", "sum", "cat", "cast")] for s in ("fold", "batch")
    ]
    assert counts == [[23, 8, 0, 0], [16, 1, 2, 1]]


def test_short_loops_and_thick_products_stay(dump):
    stages = dump(unrolled(2), *loop_inputs())
    assert stages["batch"] == stages["fold"]
    assert dump(unrolled(5), *loop_inputs(batch=7))["batch"].count("matmul") == 14


def test_a_weight_that_leaves_the_cache_is_not_transposed(dump):
    def casts(size):
        def f(x, weight):
            return mg.cat([mg.nn.functional.linear(row, weight) for row in x])

        return dump(f, mg.ones(8, 1, size), mg.ones(size, size))["batch"].count("cast")

    assert (casts(256), casts(257)) == (1, 0)


def test_large_sums_are_not_kept_alive_to_be_joined(dump):
    def f(x):
        return functools.reduce(mg.add, ((x * float(i)).sum(0) for i in range(20)))

    assert dump(f, mg.ones(64, 64))["batch"].count("sum") == 1
    assert dump(f, mg.ones(128, 64))["arena"] < 3 * 128 * 64 * 4


def test_a_large_bias_gradient_shares_the_copy_that_its_weight_needs(dump):
    stages = dump(unrolled(3), mg.zeros(3, 65, 65), mg.zeros(65, 65), mg.zeros(65))
    assert [stages["batch"].count(op) for op in ("sum", "cat")] == [1, 2]


def test_joining_stops_at_a_bound_on_memory(dump):
    def f(x, weight):
        weight = weight.detach().requires_grad_()
        loss = sum(mg.nn.functional.linear(x[t : t + 256], weight).sum() for t in range(130))
        return mg.autograd.grad(loss, weight)[0]

    # 128 of the 130 products have the 2**24 elements that may be joined.
    assert dump(f, mg.ones(385, 256), mg.ones(256, 256))["batch"].count("add") == 2


def test_batching_reads_no_operand_after_it_was_overwritten(dump):
    def f(x, weight, bias):
        y = x[0].clone()
        parts = []
        for _ in range(8):
            parts += [y.sum(0), mg.nn.functional.linear(y, weight)]
            y.mul_(2), weight.add_(1)
        return {"sums": parts[0] + parts[2] + parts[4] + parts[6], "products": mg.cat(parts[1::2])}

    stages = dump(f, *loop_inputs())
    assert stages["batch"] == stages["fold"]


def test_a_step_frees_its_old_gradients_first():
    weight = mg.ones(1 << 16, requires_grad=True)

    @mg.compile
    def step():
        weight.grad = None
        weight.square().sum().backward()

    step()
    address = weight.grad.data_ptr()
    step()
    kept = weight.grad
    step()
    assert kept.data_ptr() == address != weight.grad.data_ptr()
    assert kept.equal(weight.grad)
