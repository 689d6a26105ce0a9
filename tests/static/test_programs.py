"""Explicit programs: building them, running them, and deriving test programs."""

import copy
import inspect
import threading

import numpy as np
import pytest

import minigrad
from minigrad import TraceError, lr, nn, optim, static
from minigrad.nn import functional as F

run = static.Executor("cpu").run
RNG = np.random.default_rng(0)
FEED = {"x": RNG.standard_normal((6, 4)).astype("float32"), "y": RNG.integers(0, 3, 6)}


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


class Classifier:
    """A training program with everything that has state, and test clones from both sides."""

    def __init__(self):
        self.main, self.startup = static.Program(), static.Program()
        with static.program_guard(self.main, self.startup):
            x, y = static.data("x", [None, 4]), static.data("y", [None], "int64")
            self.model = nn.Sequential(
                nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
            )
            self.runs = static.create_global_var([], 0, "int64", name="runs")
            self.runs += 1
            self.logits = self.model(x)
            self.loss = F.cross_entropy(self.logits, y)
            self.early_test = self.main.clone(for_test=True)
            self.decay = lr.PiecewiseDecay([1, 2], [0.1, 0.01, 0.001])
            self.optimizer = optim.Adam(self.model.parameters(), lr=self.decay)
            self.optimizer.minimize(self.loss)
            self.rate = self.decay()
        self.test = self.main.clone(for_test=True)

    def state(self):
        moments = [t for entry in self.optimizer.state.values() for t in entry.values()]
        tensors = [*self.model.state_dict().values(), *moments, self.runs]
        return (
            [t.numpy().tobytes() for t in tensors],
            self.decay.step_num,
            self.optimizer.num_updates,
        )

    def state_and_seed(self):
        return self.state(), minigrad.default_generator.get_state().tolist()


@pytest.fixture
def net():
    return Classifier()


@pytest.fixture
def program():
    """An open program. An Executor may run it from inside its guard."""
    program = static.Program()
    with static.program_guard(program):
        yield program


class TestGuard:
    @pytest.mark.parametrize(
        "call",
        [
            static.default_main_program,
            static.default_startup_program,
            lambda: static.data("x", [1]),
            lambda: static.create_global_var([1], 0, "float32"),
        ],
    )
    def test_outside_a_guard_the_error_points_to_one(self, call):
        with pytest.raises(RuntimeError, match="program_guard"):
            call()

    def test_guards_nest_and_end_on_an_exception(self):
        outer, inner, startup = static.Program(), static.Program(), static.Program()
        with static.program_guard(outer, startup):
            with pytest.raises(KeyError), static.program_guard(inner):
                assert static.default_main_program() is inner
                raise KeyError
            assert static.default_main_program() is outer
            assert static.default_startup_program() is startup
        assert (minigrad.ones(2) + 1).tolist() == [2, 2]

    def test_another_thread_stays_eager(self, program):
        results = []
        thread = threading.Thread(target=lambda: results.append((minigrad.ones(1) * 3).item()))
        thread.start()
        thread.join()
        assert results == [3]
        assert str(program) == ""

    def test_a_program_can_be_extended_after_it_ran(self):
        program = static.Program()
        with static.program_guard(program):
            y = static.data("x", [None]) * 2
        assert run(program, {"x": [1]}, [y])[0] == [2]
        with static.program_guard(program):
            z = y + 1
        assert run(program, {"x": [1]}, [y, z]) == [[2], [3]]

    def test_a_variable_has_no_values_and_stays_in_its_program(self):
        with static.program_guard(static.Program()):
            x = static.data("x", [1])
            with pytest.raises(TraceError, match=r"minigrad\.cond") as caught:
                bool(x > 0)
        assert str(caught.value).startswith(f"{__file__}:{caught.tb.tb_lineno}: ")
        with pytest.raises(TraceError, match=r"Executor\.run"):
            x + 1
        other = static.Program()
        with static.program_guard(other), pytest.raises(TraceError, match="belongs to a program"):
            x + 1
        with pytest.raises(ValueError, match="another program"):
            run(other, fetch_list=[x])

    def test_eager_training_calls_point_to_minimize(self, program):
        model = nn.Linear(2, 1)
        optimizer = optim.SGD(model.parameters())
        loss = model(static.data("x", [None, 2])).sum()
        for call in loss.backward, optimizer.step, optimizer.zero_grad, lambda: model.bias.grad:
            with pytest.raises(TraceError, match="minimize"):
                call()

    def test_a_history_from_outside_is_refused(self):
        doubled = minigrad.ones(1, requires_grad=True) * 2
        with static.program_guard(static.Program()), pytest.raises(TraceError, match="history"):
            doubled + 1

    def test_replacing_a_modules_tensor_is_refused(self, program):
        model = nn.Module()
        model.register_buffer("total", minigrad.zeros(1))
        with pytest.raises(TraceError, match="copy_"):
            model.total = model.total + static.data("x", [1])

    def test_converting_a_model_that_a_program_uses_is_refused(self, net):
        net.model.double()
        with pytest.raises(TraceError, match=r"was float32 .* is float64"):
            run(net.main, FEED)


class TestActingAtOnce:
    def test_initialization_and_loading_happen_once(self):
        main = static.Program()
        with static.program_guard(main):
            model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False)).to(minigrad.float64)
            model.apply(lambda m: m.weight.data.fill_(2) if isinstance(m, nn.Linear) else None)
            nn.init.zeros_(model[0].bias)
            model[1].load_state_dict({"weight": minigrad.full((1, 1), 3.0)})
            twin = copy.deepcopy(model)
            y = model(static.data("x", [None, 1], "float64"))
            optim.SGD(model[1].parameters(), lr=0.5).minimize(y.sum())
        assert [run(main, {"x": [[1]]}, [y])[0].item() for _ in range(3)] == [6, 4, 2]
        assert [p.item() for p in twin.parameters()] == [2, 0, 3]

    def test_a_parameter_is_drawn_once_and_as_eagerly(self):
        minigrad.manual_seed(1)
        want = minigrad.randn(3) * 0.1, minigrad.rand(2), minigrad.rand(2)
        main = static.Program()
        with static.program_guard(main):
            minigrad.manual_seed(1)
            w = nn.Parameter(minigrad.randn(3) * 0.1)
            noise = minigrad.rand(2)
        got = w, run(main, fetch_list=[noise])[0], run(main, fetch_list=[noise])[0]
        assert [t.tolist() for t in got] == [t.tolist() for t in want]

    def test_a_parameter_cannot_come_from_a_feed(self, program):
        with pytest.raises(TraceError, match="feed"):
            nn.Parameter(static.data("x", [2]) * 2)


class TestStartup:
    def test_it_restores_all_that_the_guard_created(self, net):
        initial = net.state()
        for _ in range(2):
            minigrad.manual_seed(0)
            losses = [run(net.main, FEED, [net.loss])[0] for _ in range(3)]
            assert net.state() != initial
            assert net.runs.item() == 3
            run(net.startup)
            assert net.state() == initial
        minigrad.manual_seed(0)
        assert [run(net.main, FEED, [net.loss])[0] for _ in range(3)] == losses

    def test_it_leaves_alone_what_was_there_before(self):
        model, main, startup = nn.Linear(1, 1), static.Program(), static.Program()
        with static.program_guard(main, startup):
            optim.SGD(model.parameters(), lr=1).minimize(model.bias.sum())
        before = model.bias.item()
        run(main)
        run(startup)
        assert model.bias.item() == pytest.approx(before - 1)


class TestFreeSizes:
    def test_model_code_works_on_batch_and_length(self):
        table = nn.Embedding(20, 4)

        def model(ids):
            batch, length = ids.shape
            x = table(ids) + table(minigrad.arange(ids.shape[1]))
            causal = minigrad.arange(length)[:, None] >= minigrad.arange(length)
            mixed = (x @ x.transpose(1, 2)).masked_fill(~causal, -1e9).softmax(-1) @ x
            shifted = minigrad.zeros(batch, length + 1, 4)
            shifted[:, 1:] = mixed
            return shifted.view(x.shape[0], -1) / length, mixed[:, -1].argmax(1), x[:, 1::2].mean(0)

        main = static.Program()
        with static.program_guard(main):
            outputs = model(static.data("ids", [None, -1], "int64"))
        for shape in (1, 1), (3, 5), (2, 12), (3, 5):
            ids = minigrad.randint(20, shape)
            for got, want in zip(run(main, {"ids": ids}, outputs), model(ids), strict=True):
                want = want.detach().numpy()
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                np.testing.assert_allclose(got, want, rtol=1e-6)

    def test_a_feed_is_needed_for_its_size_alone(self, program):
        count = minigrad.ones(static.data("x", [None, 2]).shape[0] * 2).sum()
        assert run(program, {"x": np.zeros((3, 2))}, [count]) == [6]
        with pytest.raises(ValueError, match="'x' is missing"):
            run(program, {}, [count])

    @pytest.mark.parametrize(
        "use", [lambda n: n > 4, lambda n: n == 1, range, float, lambda n: 1 / n, lambda n: n * 0.5]
    )
    def test_python_cannot_compute_with_a_free_size(self, program, use):
        with pytest.raises(TraceError, match=r"x\.shape\[0\]"):
            use(static.data("x", [None]).shape[0])

    def test_a_shape_error_comes_where_the_operation_is_built(self, program):
        with pytest.raises(RuntimeError, match=r"matmul.*\(x.shape\[0\], 784\) by \(128, 10\)"):
            nn.Linear(128, 10)(static.data("x", [None, 784]))

    def test_a_check_that_had_to_wait_names_its_line(self, program):
        line, pairs = here(), static.data("x", [None]).view(-1, 2)
        with pytest.raises(RuntimeError, match=r"view: .* 3 elements.*'x' \(3,\)") as caught:
            run(program, {"x": [1, 2, 3]}, [pairs])
        assert line in caught.value.__notes__[0]


class TestFeeds:
    @pytest.mark.parametrize(
        ("feed", "message"),
        [
            ({"x": FEED["x"]}, r"'y' is missing: expected int64 \(None,\), got \['x'\]"),
            ({"x": FEED["x"], "Y": FEED["y"]}, r"'Y'.* no such input.*'y' int64 \(None,\)"),
            ({**FEED, "x": np.zeros(4)}, r"'x': expected float32 \(.*, 4\), got float32 \(4,\)"),
            ({**FEED, "x": np.zeros((6, 5))}, r"'x': expected .*, 4\), got .*\(6, 5\)"),
            ({**FEED, "y": np.zeros(6)}, r"'y': expected int64 .* got float64"),
            ({**FEED, "x": np.zeros((6, 4), "uint8")}, r"'x': expected float32 .* got uint8"),
            ({**FEED, "y": np.full(6, 2**63, "uint64")}, r"'y'.* values from 9223372036854775808"),
            ({**FEED, "y": None}, r"'y': expected int64 .* got object"),
            ({**FEED, "x": [[1, 2], [3]]}, r"'x': expected float32"),
            ({**FEED, "y": FEED["y"][:5]}, r"need 6 targets.*'x' \(6, 4\), 'y' \(5,\)"),
        ],
    )
    def test_a_bad_feed_is_named_and_changes_nothing(self, net, feed, message):
        before = net.state_and_seed()
        with pytest.raises(ValueError, match=message):
            run(net.main, feed, [net.loss])
        assert net.state_and_seed() == before

    @pytest.mark.parametrize(
        "convert",
        [
            lambda a: a.astype("float64" if a.dtype.kind == "f" else "uint16"),
            lambda a: a.astype(a.dtype.newbyteorder()),
            lambda a: a[::-1].copy()[::-1],
            lambda a: minigrad.tensor(a).to(minigrad.float64 if a.ndim > 1 else minigrad.int32),
            np.asfortranarray,
            np.ndarray.tolist,
        ],
    )
    def test_feeds_of_other_forms_are_converted(self, net, convert):
        feed = {name: convert(array) for name, array in FEED.items()}
        assert run(net.test, feed, [net.loss]) == run(net.test, FEED, [net.loss])

    @pytest.mark.parametrize("dtype", [minigrad.bfloat16, minigrad.float32])
    @pytest.mark.parametrize(
        "given", [[1, 2], np.array([1.0, 2]), minigrad.arange(1, 3).bfloat16()]
    )
    def test_bfloat16_is_converted_like_other_floats(self, program, dtype, given):
        x = static.data("x", [2], dtype)
        assert run(program, {"x": given}, [x.float()])[0].tolist() == [1, 2]

    @pytest.mark.parametrize("feed", [{}, {"x": np.ones(2, bool)}, {"y": [1, 2]}])
    def test_a_bad_feed_for_bfloat16_is_described(self, program, feed):
        x = static.data("x", [2], minigrad.bfloat16)
        with pytest.raises(ValueError, match=r"bfloat16 \(2,\)"):
            run(program, feed, [x])

    def test_a_run_never_changes_its_feed(self, program):
        x = static.data("x", [2])
        x[0] = 9
        given = np.ones(2, "float32")
        assert run(program, {"x": given}, [x])[0].tolist() == [9, 1]
        assert given.tolist() == [1, 1]

    def test_two_feeds_cannot_share_a_name(self, program):
        static.data("x", [1])
        with pytest.raises(ValueError, match="already"):
            static.data("x", [1])

    def test_a_bad_label_raises_as_eagerly_and_updates_nothing(self, net):
        weights = [p.tolist() for p in net.model.parameters()]
        with pytest.raises(IndexError, match="target 3 is out of range for 3 classes"):
            run(net.main, {**FEED, "y": np.full(6, 3)})
        assert [p.tolist() for p in net.model.parameters()] == weights
        assert net.decay.step_num == 0
        run(net.main, FEED)
        assert net.decay.step_num == 1


class TestFetches:
    def test_by_variable_or_by_name(self, net):
        weight = net.model[0].weight
        fetches = [net.logits, net.rate, weight, net.runs]
        values = run(net.main, FEED, [*fetches, *(fetch.name for fetch in fetches)])
        for by_variable, by_name in zip(values[:4], values[4:], strict=True):
            np.testing.assert_array_equal(by_variable, by_name, strict=True)
        assert (net.runs.name, values[1], values[3]) == ("runs", 0.1, 1)
        assert values[2].tolist() == weight.tolist()
        with pytest.raises(ValueError, match="no variable named 'nope'"):
            run(net.main, FEED, ["nope"])

    def test_results_own_their_memory(self):
        w, main = minigrad.zeros(2), static.Program()
        with static.program_guard(main):
            x = static.data("x", [2])
            w += x
            fetches = [w, w[:1], x, x * 2]
        given = np.ones(2, "float32")
        first = run(main, {"x": given}, fetches, return_numpy=False)
        given += 1
        run(main, {"x": given}, fetches)
        assert [t.tolist() for t in first] == [[1, 1], [1], [1, 1], [2, 2]]

    def test_only_the_feeds_that_are_used_are_needed(self, net):
        assert run(net.test, {"x": FEED["x"]}, [net.logits])[0].shape == (6, 3)
        with pytest.raises(ValueError, match="'y' is missing"):
            run(net.main, {"x": FEED["x"]}, [net.logits])

    def test_a_variable_that_is_not_persistable_starts_again(self, program):
        kept = static.create_global_var([1], 5, "float32")
        fresh = static.create_global_var([1], 5, np.float32, persistable=False, name="fresh")
        kept += 1
        fresh += 1
        assert [run(program, fetch_list=[kept, "fresh"]) for _ in range(2)] == [[6, 6], [7, 6]]

    def test_threads_share_a_program(self, net):
        feeds = [{"x": FEED["x"][: 1 + i]} for i in range(4)]
        want = [run(net.test, feed, [net.logits])[0].tolist() for feed in feeds]
        got = [[] for _ in feeds]

        def work(i):
            for _ in range(50):
                got[i].append(run(net.test, feeds[i], [net.logits])[0].tolist())

        threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert got == [[result] * 50 for result in want]


class TestGradients:
    def test_append_backward_pairs_parameters_with_gradients(self):
        used, frozen, unused = (
            nn.Linear(2, 1),
            nn.Linear(2, 2).requires_grad_(False),
            nn.Linear(2, 2),
        )
        main = static.Program()
        with static.program_guard(main):
            x = static.data("x", [None, 2])
            unused(x)
            pairs = static.append_backward(used(frozen(x)).square().mean())
        assert [id(p) for p, _ in pairs] == [id(used.weight), id(used.bias)]
        x = minigrad.randn(5, 2)
        grads = run(main, {"x": x}, [grad for _, grad in pairs])
        assert used.weight.grad is None
        used(frozen(x)).square().mean().backward()
        assert [g.tolist() for g in grads] == [used.weight.grad.tolist(), used.bias.grad.tolist()]

    def test_gradients_of_a_feed_to_any_order(self, program):
        x, other = static.data("x", [None]), static.data("other", [1])
        first, none = static.gradients(x**4, [x, other])
        (second,) = static.gradients([first], [x])
        (third,) = static.gradients(second, x, [minigrad.full_like(x, 0.5)])
        assert none is None
        got = run(program, {"x": [1, 2]}, [first, second, third])
        assert [g.tolist() for g in got] == [[4, 32], [12, 48], [12, 24]]

    def test_a_loss_with_a_derivative_in_it_trains(self, program):
        w, x = nn.Parameter(minigrad.tensor([3.0])), static.data("x", [1])
        (slope,) = static.gradients(w * x * x, x)
        optim.SGD([w], lr=0.25).minimize(slope.sum())
        assert run(program, {"x": [2]}, [w]) == [2]

    def test_a_loss_has_one_element(self, program):
        with pytest.raises(RuntimeError, match="one element"):
            static.append_backward(nn.Linear(2, 1)(static.data("x", [None, 2])))

    def test_two_optimizers_each_update_their_own(self, program):
        a, b = nn.Parameter(minigrad.tensor(1.0)), nn.Parameter(minigrad.tensor(10.0))
        total = a + b
        optim.SGD([a], lr=1).minimize(total)
        optim.SGD([b], lr=2).minimize(-total)
        assert run(program, fetch_list=[a, b, total]) == [0, 12, 11]

    def test_programs_and_eager_code_share_parameters(self):
        w, up, down = nn.Parameter(minigrad.zeros(())), static.Program(), static.Program()
        for program, sign in (up, -3), (down, 1):
            with static.program_guard(program):
                optim.SGD([w], lr=1).minimize(w * sign)
        run(up)
        w.data *= 10
        assert run(down, fetch_list=[w]) == [29]

    def test_freezing_a_parameter_takes_effect_in_the_next_run(self, net):
        first, last = net.model[0].weight, net.model[3].weight
        run(net.main, FEED)
        first.requires_grad = False
        before = first.tolist(), last.tolist()
        run(net.main, FEED)
        assert first.tolist() == before[0]
        assert last.tolist() != before[1]


class TestTestPrograms:
    @pytest.mark.parametrize("which", ["early_test", "test"])
    def test_it_changes_no_bit_and_computes_what_eval_does(self, net, which):
        for _ in range(3):
            run(net.main, FEED)
        before = net.state_and_seed()
        results = [run(getattr(net, which), FEED, [net.logits, net.loss])[0] for _ in range(5)]
        assert net.state_and_seed() == before
        want = net.model.eval()(minigrad.from_numpy(FEED["x"])).tolist()
        assert [result.tolist() for result in results] == [want] * 5
        with pytest.raises(TraceError, match=r"later eval\(\) cannot change"):
            run(net.main, FEED)
        net.model.train()
        run(net.main, FEED)
        assert net.decay.step_num == 4

    def test_a_plain_clone_trains(self, net):
        run(net.main.clone(), FEED, [net.loss])
        assert net.optimizer.num_updates == 1

    def test_it_can_be_extended(self, net):
        with static.program_guard(net.test):
            guesses = net.logits.argmax(1)
        logits, got = run(net.test, FEED, [net.logits, guesses])
        assert got.tolist() == logits.argmax(1).tolist()
        with pytest.raises(ValueError, match="another program"):
            run(net.main, FEED, [guesses])

    def test_passing_the_training_flag_on_is_understood(self, program):
        module, x = nn.Module(), static.data("x", [100])
        y = F.dropout(
            x.relu(),
            training=module.training,
        )
        feed = {"x": np.ones(100)}
        assert run(program, feed, [y])[0].min() == 0
        assert run(program.clone(for_test=True), feed, [y])[0].min() == 1

    @pytest.mark.parametrize(
        "call",
        [
            lambda m, x: F.dropout(x, 0.5, m.training, False),
            lambda m, x: F.dropout(training=m.training, p=abs(-1) / 2, input=x.relu()),
            lambda m, x: F.dropout(x, training=m.training, p=0.5 if x.ndim else 0.1).relu(),
            lambda m, x: F.dropout(x, training=m.training if x.ndim else False).relu(),
            lambda m, x: F.dropout(x, training=m.training, **{"p": 0.5}),
            lambda m, x: F.dropout(F.dropout(x, training=m.training), training=m.training),
            lambda m, x: F.dropout(x, 0.5, m.training, **{"inplace": False}),
            lambda m, x: F.dropout(*[x], 0.5, m.training),
            lambda m, x: F.dropout(x, training=m.training, p=0.1 if x is None else 0.5),
            lambda m, x: F.dropout(x, training=m.training, p=len([0 for _ in "a"]) / 2),
        ],
    )
    def test_the_flag_may_stand_anywhere_among_the_arguments(self, program, call):
        y, feed = call(nn.Module(), static.data("x", [100])), {"x": np.ones(100)}
        assert run(program, feed, [y])[0].min() == 0
        assert run(program.clone(for_test=True), feed, [y])[0].min() == 1

    @pytest.mark.parametrize(
        "call",
        [
            lambda m, x: F.dropout(x, 0.5 if m.training else 0.1),
            lambda m, x: F.dropout(x, 0.5 * m.training + 0.1),
            lambda m, x: F.dropout(x, training=m.training or x.ndim == 1),
            lambda m, x: F.dropout(x, training=not m.training),
            lambda m, x: F.dropout(x, training=m.training < x.ndim < 3),
            lambda m, x: F.dropout(x, sum([m.training for _ in "a"]) / 2),
            lambda m, x: F.dropout(x, max(m.training, 0.1) / 2),
            lambda m, x: (lambda x, flag: F.dropout(x, 0.5 if flag else 0.1))(x, m.training),
        ],
    )
    def test_a_flag_that_is_worked_on_within_the_call_is_refused(self, program, call):
        call(nn.Module(), static.data("x", [100]))
        with pytest.raises(TraceError, match=r"depends on module\.training"):
            program.clone(for_test=True)

    def test_a_branch_on_the_training_flag_is_refused(self, program):
        module, x = nn.Module(), static.data("x", [1])
        line, _ = here(), x + minigrad.randn(1) if module.training else x
        with pytest.raises(TraceError, match="eval") as caught:
            program.clone(for_test=True)
        assert str(caught.value).startswith(line)

    def test_a_result_that_needs_a_skipped_write_is_refused(self, program):
        x, total = static.data("x", [1]), static.create_global_var([1], 0, "float32")
        before = total + x
        total += x
        after = total + x
        test = program.clone(for_test=True)
        assert run(test, {"x": [1]}, [before, total]) == [1, 0]
        with pytest.raises(TraceError, match="changes no state"):
            run(test, {"x": [1]}, [after])


class TestListing:
    def test_it_shows_inputs_operations_shapes_and_lines(self, program):
        x = static.data("x", [None, 3])
        line, _ = here(), x.tanh().sum(1)
        assert str(program).splitlines() == [
            "input x: float32(x.shape[0], 3)",
            f"# {line}",
            "%1: float32(x.shape[0], 3) = tanh(x)",
            "%2: float32(x.shape[0],) = sum(%1, dims=(1,), divisor=1)",
        ]

    def test_updates_are_marked_and_absent_from_a_test_program(self, net):
        assert "update adam(" in str(net.main)
        assert "update" not in str(net.test)
        assert "dropout" not in str(net.test)

    def test_to_dot_has_an_edge_for_each_use(self, program):
        x = static.data('say "x"', [1])
        x * x.exp()
        dot = program.to_dot()
        assert dot.startswith("digraph")
        assert 'label="say \\"x\\": float32(1,)"' in dot
        edges = [line.strip() for line in dot.splitlines() if "->" in line]
        assert edges == ["input0 -> op0;", "input0 -> op1;", "op0 -> op1;"]


def test_the_fetch_list_may_be_any_iterable():
    main = static.Program()
    with static.program_guard(main):
        x = static.data("x", [1])
        variables = [x + 1, x + 2]
    assert static.Executor().run(main, {"x": [1.0]}, iter(variables)) == [2, 3]


def test_a_size_that_is_no_integer_is_not_rounded():
    with static.program_guard(static.Program()), pytest.raises(TypeError, match="integer"):
        static.data("x", [None, 2.5])
