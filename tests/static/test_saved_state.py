"""`static.save` and `static.load`: a program goes on exactly, or the file is refused whole."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from static.saved_models import FIXTURES, Training, Turns

import minigrad as mg
from minigrad import nn, optim, static


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


def test_a_fresh_process_goes_on_with_the_same_bits(path):
    training = Training()
    training.train(3)
    static.save(training.main, path)
    script = (
        "import sys, minigrad; from static.saved_models import Training\n"
        "minigrad.zeros(1).name; t = Training()\n"  # so that automatic names differ
        "minigrad.static.load(t.main, sys.argv[1]); print(t.train(3))"
    )
    paths = [str(Path(__file__).parents[1]), str(Path(mg.__file__).parents[1])]
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {paths}\n{script}", path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(training.train(3))


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_goes_back_in_a_program_that_has_run_on(steps, path):
    training = Training()
    training.train(steps)
    static.save(training.main, path)
    expected = training.train(4)
    static.load(training.main, path)
    assert training.decay.step_num == training.optimizer.num_updates == steps
    assert training.train(4) == expected


def test_the_file_of_version_1_resumes():
    training = Training()
    static.load(training.main, FIXTURES / "state-1.safetensors")
    expected = mg.load(FIXTURES / "static-1-expected.safetensors")["training"]
    np.testing.assert_allclose(training.train(3), expected, rtol=1e-4)


def test_the_traced_file_of_version_1_resumes():
    turns = Turns()
    turns.step(0)
    static.load(turns.step.program, FIXTURES / "state-1-traced.safetensors")
    expected = mg.load(FIXTURES / "static-1-expected.safetensors")["turns"]
    np.testing.assert_allclose(turns.train(4, 9), expected, rtol=1e-4)


@pytest.mark.parametrize("steps", [3, 4, 5])
def test_a_function_resumes_whichever_of_its_traces_ran_last(steps, path):
    turns, other = Turns(), Turns()
    turns.train(0, steps)
    static.save(turns.step.program, path)
    expected = turns.train(steps, steps + 5)
    other.step(0)
    static.load(other.step.program, path)
    assert other.train(steps, steps + 5) == expected


def test_a_scheduler_the_loops_draws_and_extra_state_resume_too(path):
    class Tagged(nn.Linear):
        tag = None

        def get_extra_state(self):
            return self.tag

        def set_extra_state(self, tag):
            self.tag = tag

    def build():
        layer = Tagged(2, 1)
        optimizer = optim.SGD(layer.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        with static.program_guard(main := static.Program()):
            optimizer.minimize(loss := layer(static.data("x", [3, 2])).square().mean())

        def epoch():
            (value,) = static.Executor().run(main, {"x": mg.randn(3, 2)}, [loss])
            scheduler.step()
            return value.item(), layer.tag

        return main, layer, lambda n: [epoch() for _ in range(n)]

    (main, layer, train), (other, _, train_other) = build(), build()
    train(3)
    layer.tag = "halfway"
    static.save(main, path)
    expected = train(3)
    static.load(other, path)
    assert train_other(3) == expected


def test_loading_does_not_write_to_a_batch_that_the_function_has_kept(path):
    previous = mg.zeros(2)

    @mg.compile
    def change(x):
        nonlocal previous
        difference, previous = x - previous, x
        return difference

    change(mg.ones(2))
    static.save(change.program, path)
    change(batch := mg.full((2,), 5.0))
    static.load(change.program, path)
    assert (batch.tolist(), change(batch).tolist()) == ([5, 5], [4, 4])


def test_a_tensor_that_cannot_be_written_stops_the_load_before_it_starts(path):
    layer = nn.Linear(1, 1)
    layer.register_buffer("table", mg.ones(1).expand(3))
    with static.program_guard(main := static.Program()):
        layer(static.data("x", [1]))
    static.save(main, path)
    nn.init.constant_(layer.weight, 7)
    with pytest.raises(ValueError, match=r"'module_0\.table'"):
        static.load(main, path)
    assert layer.weight.item() == 7


def compiled_step():
    model, carried = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()), mg.zeros(())
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler, scaler = optim.lr_scheduler.StepLR(optimizer, 2), mg.GradScaler(growth_interval=2)
    generator = mg.Generator()

    @mg.compile
    def step():
        optimizer.zero_grad()
        loss = model(mg.randn(4, 2, generator=generator)).sub(1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return carried.add_(loss.detach()).clone()

    return lambda n: [(step().item(), scaler.get_scale()) for _ in range(n)], step


def test_a_traced_program_resumes(path):
    (train, step), (train_other, other) = compiled_step(), compiled_step()
    train(3)
    static.save(step.program, path)
    expected = train(4)
    with pytest.raises(TypeError, match="called function"):
        static.load(other.program, path)
    train_other(1)
    static.load(other.program, path)
    assert train_other(4) == expected


def test_a_test_program_takes_its_part_of_a_training_file(path):
    first, second = Training(), Training()
    first.train(2)
    static.save(first.main, path)
    static.load(second.test, path)
    scores = [
        static.Executor().run(t.test, {"x": mg.ones(1, 2)}, t.scores) for t in (first, second)
    ]
    np.testing.assert_array_equal(*scores)
    assert second.optimizer.num_updates == 0


def corrupt_moment(content):
    content["objects"]["Adam_0"]["state"][0]["exp_avg"] = mg.zeros(9)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"width": 4}, None, r"'module_0.0.weight' is float32 \(4, 2\) in the file, but .*\(3, 2"),
        ({"optimizer": optim.SGD}, None, "the file lacks 'Adam_0'; the program lacks 'SGD_0'"),
        ({}, lambda c: c["tensors"].pop("global.steps"), "the file lacks 'global.steps'"),
        ({}, lambda c: c["tensors"].update(random=np.zeros(2)), "'random' is no tensor"),
        ({}, corrupt_moment, "'Adam_0'.*exp_avg"),
        ({}, lambda c: c["objects"].update(Adam_0=None), "'Adam_0'"),
        ({}, lambda c: c.update(objects=3), "corrupt"),
        ({}, lambda c: c.update(labels={"module_0": 3}), "corrupt"),
        ({}, lambda c: c["grads"].update(parameter_0=mg.ones(2)), "contradict each other"),
        ({}, lambda c: c.update(version=2), "needs a newer minigrad"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(options, change, message, path):
    other = Training(**options)
    other.train(3)
    static.save(other.main, path)
    if change:
        change(content := mg.load(path))
        mg.save(content, path)
    mg.manual_seed(0)
    expected = Training().train(4)
    mg.manual_seed(0)
    first = (training := Training()).train(1)
    with pytest.raises(ValueError, match=message):
        static.load(training.main, path)
    assert first + training.train(3) == expected


def test_a_startup_program_has_nothing_to_save(path):
    with pytest.raises(ValueError, match="pass the main program"):
        static.save(Training().startup, path)


def test_each_reader_names_the_one_for_another_kind_of_file():
    state, model = FIXTURES / "state-1.safetensors", FIXTURES / "model-1.safetensors"
    plain, program = FIXTURES / "format-1.safetensors", Training().main
    for path, reader in (model, "static.load_inference_model"), (plain, "minigrad.load"):
        with pytest.raises(ValueError, match=f"; {reader} reads this file"):
            static.load(program, path)
    for path, reader in (state, "static.load"), (plain, "minigrad.load"):
        with pytest.raises(ValueError, match=f"; {reader} reads this file"):
            static.load_inference_model(path, static.Executor())
    assert mg.load(state)["tensors"]["global.steps"] == 3


LOOK_ALIKES = {
    "modules": lambda: nn.Linear(1, 1),
    "parameters": lambda: nn.Parameter(mg.randn(1)),
}


def use(thing, x):
    return thing(x) if callable(thing) else thing * x


def value_of(thing):
    return getattr(thing, "weight", thing).item()


def in_variables(make, is_swapped):
    with static.program_guard(program := static.Program()):
        a, b, x = make(), make(), static.data("x", [1])
        use(b, x) + use(a, x) if is_swapped else use(a, x) + use(b, x)
    return program, a


def in_a_container(make, is_swapped):
    with static.program_guard(program := static.Program()):
        run, x = SimpleNamespace(nets={"a": make(), "b": make()}), static.data("x", [1])
        sum(use(run.nets[key], x) for key in ("ba" if is_swapped else "ab"))
    return program, run.nets["a"]


@pytest.mark.parametrize("kind", LOOK_ALIKES)
@pytest.mark.parametrize("build", [in_variables, in_a_container])
def test_look_alikes_that_are_used_in_another_order_are_not_swapped(build, kind, path):
    (program, a), (same, twin) = (build(LOOK_ALIKES[kind], False) for _ in range(2))
    static.save(program, path)
    static.load(same, path)
    assert value_of(twin) == value_of(a)
    swapped, twin = build(LOOK_ALIKES[kind], True)
    before = value_of(twin)
    with pytest.raises(ValueError, match=r"a.* is '\w+_0' in the file, but '\w+_1' here"):
        static.load(swapped, path)
    assert value_of(twin) == before


def test_nor_are_those_in_an_object_whose_package_begins_with_our_name(path):
    def build(is_swapped):
        nets = type("Nets", (), {"__module__": "minigrad_models"})()
        nets.a, nets.b = nn.Linear(1, 1), nn.Linear(1, 1)
        with static.program_guard(program := static.Program()):
            x = static.data("x", [1])
            nets.a(nets.b(x)) if is_swapped else nets.b(nets.a(x))
        return program

    static.save(build(False), path)
    with pytest.raises(ValueError, match=r"nets\.a is"):
        static.load(build(True), path)


def test_nor_are_those_that_only_a_helper_names(path):
    def towers(x, is_swapped):
        left, right = nn.Linear(1, 1), nn.Linear(1, 1)
        return right(x) + left(x) if is_swapped else left(x) + right(x)

    def build(is_swapped):
        with static.program_guard(program := static.Program()):
            towers(towers(static.data("x", [1]), False), is_swapped)
        return program

    static.save(build(False), path)
    static.load(build(False), path)
    with pytest.raises(ValueError, match="left' is 'module_2' in the file"):
        static.load(build(True), path)


def test_a_function_whose_variables_are_renamed_loads_unless_that_would_swap_them(path):
    def build(first, second):
        nets = {first: nn.Linear(1, 1), second: nn.Linear(1, 1)}
        exec(f"def step(x): return {first}(x) - {second}(x)", nets)
        (step := mg.compile(nets["step"]))(mg.ones(1))
        return step

    saved, renamed, reordered = build("gen", "disc"), build("g", "d"), build("artist", "critic")
    static.save(saved.program, path)
    static.load(renamed.program, path)
    assert renamed(mg.ones(1)) == saved(mg.ones(1))
    with pytest.raises(ValueError, match=r"\['disc', 'gen'\] have other names"):
        static.load(reordered.program, path)


def test_an_optimizers_moments_are_not_swapped(path):
    def build(order):
        a, b = nn.Linear(1, 1), nn.Linear(1, 1)
        optimizer = optim.Adam([a.weight, b.weight][::order])
        with static.program_guard(program := static.Program()):
            optimizer.minimize(a(b(static.data("x", [1]))).sum())
        return program

    static.save(build(1), path)
    with pytest.raises(ValueError, match="'Adam_0' has its parameters in another order"):
        static.load(build(-1), path)


@pytest.mark.parametrize("last", ["even", "odd", "neither"])
def test_tensors_that_only_some_branches_change_resume_too(last, path):
    def build():
        evens, odds, table = mg.zeros(()), mg.zeros(()), mg.rand(())

        @mg.compile
        def step(kind):
            if kind != "neither":
                (evens if kind == "even" else odds).add_(1)
            return evens * 10 + odds + table * 0

        return step

    step, other = build(), build()
    for kind in "even", "odd", "odd", last:
        step(kind)
    static.save(step.program, path)
    assert len(mg.load(path)["tensors"]) == 2
    other("odd")
    static.load(other.program, path)
    assert other("neither") == step("neither")


@pytest.mark.parametrize("use", ["{0}(x) - {1}(x)", "{0}({1}(x))"])
def test_look_alikes_may_be_renamed_only_in_a_program_that_is_otherwise_the_same(use, path):
    def build(first, second, result):
        script = f"""
with static.program_guard(program := static.Program()):
    {first}, {second}, x = nn.Linear(1, 1), nn.Linear(1, 1), static.data("x", [1])
    {result}"""
        exec(script, names := {"static": static, "nn": nn})
        return names["program"], names[first]

    (program, a), (renamed, p) = (build(*names, use.format(*names)) for names in ("ab", "pq"))
    static.save(program, path)
    static.load(renamed, path)
    assert value_of(p) == value_of(a)
    for result in use.format("q", "p"), "-q(x) + p(x)":
        with pytest.raises(ValueError, match="have other names"):
            static.load(build("p", "q", result)[0], path)


@pytest.mark.filterwarnings("ignore::minigrad.EagerFallbackWarning")
@pytest.mark.parametrize("eagerly", [False, True])
def test_what_only_other_calls_have_changed_resumes_too(eagerly, path):
    def build():
        count, table, total = mg.zeros(()), mg.rand(()), mg.zeros(())
        box, items = SimpleNamespace(pair=(mg.zeros(()), mg.zeros(()))), {"last": mg.zeros(())}
        log = []

        @mg.compile
        def step(x, is_rare):
            nonlocal total
            log.append(x)
            if is_rare:
                count.add_(x.item() if eagerly else x)
                total, box.pair, items["last"] = total + x * 2, (box.pair[1] + x, x * 3), x
            return mg.stack([count, total, *box.pair, items["last"], table * 0])

        step.clear_log = log.clear
        return step

    step = build()
    for is_rare in False, True, True, False:
        step(mg.tensor(1.0), is_rare)
        step.clear_log() if is_rare else None
    for _ in range(2):  # a run that has only loaded them saves them too
        static.save(step.program, path)
        assert len(mg.load(path)["tensors"]) == 5
        step = build()
        step(mg.tensor(0.0), False)
        static.load(step.program, path)
        assert step(mg.tensor(0.0), False).tolist() == [2, 4, 4, 3, 1, 0]
