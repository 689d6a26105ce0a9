"""Writes random programs as Python source, so that a failure can be read and run by hand.

Each statement is tried eagerly at two batch sizes, and kept only if it works at both. That tells
the shapes of its results, and which of their sizes follow the batch.
"""

import contextlib
import copy
import random
import textwrap
from dataclasses import dataclass, field

import numpy as np

import minigrad as mg

WIDTH = 4
ARGUMENTS = ("x", "y", "labels", "trips")
PARAMETERS = ("w", "u", "b", "c")
BUFFERS = ("table", "row", "total", "mean", "variance")

# Thresholds are odd numbers, so that rounding noise around zero cannot decide anything.
UNARY = [
    "{a}.tanh()", "{a}.sin()", "{a}.sigmoid()", "-{a}", "({a} - 0.137).relu()", "{a} * 0.5",
    "1.25 - {a}", "({a} + 0.291).abs()", "{a}.cos().exp()", "({a} * {a} + 1).log()",
    "({a} ** 2 + 1).sqrt()", "{a}.clamp(-0.613, 0.719)", "{a}.clone()", "{a}.float().double()",
    "({a} + 0.371).floor()", "({a}.tanh() * 2.7).long().double()", "({a} > 0.137).double()",
    "{a} / (x.shape[0] + 1)", "mg.ones_like({a})", "mg.zeros_like({a}) + 0.25",
    "{a}.softmax({dim})", "{a}.log_softmax({dim})", "{a}.sum()", "{a}.mean()", "{a}.sum({dim})",
    "{a}.mean({dim}, keepdim=True)", "{a}.amax({dim})", "mg.cat([{a}, {a}.sin()], {dim})",
    "mg.arange({a}.shape[{dim}]).double() * 0.125", "{a}.masked_fill({a} < -0.213, 0.5)",
    "mg.tensor([0.5, -1.0, 0.25, 2.0], dtype=mg.float64)", "mg.ones(4, 4, dtype=mg.float64) * 0.3",
    "{a}.detach().clone().requires_grad_()",
    "({a}.sin() * 99.9).char().mul(3).byte().double().sin()",
]  # fmt: skip
BINARY = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b}.tanh()", "{a} / ({b} * {b} + 1)",
    "mg.maximum({a}, {b} + 0.0137)", "mg.where({a} > 0.137, {a}, {b})", "({a} @ {b}).tanh()",
    "{a} @ {b}.T", "mg.stack([{a}, {b}])", "mg.cat([{a}, {b}], {dim})",
    "F.mse_loss({a} + {b}, {a} * {b})", "F.linear({a}, w, {b})",
    "(({a} > 0.137) ^ ({b} < 0.291)) * {a}", "({a}.float() * {b}.float() + 1).detach().double()",
]  # fmt: skip
RANDOM = [
    "F.dropout({a}, 0.4)", "mg.rand_like({a})", "{a} + mg.randn_like({a})",
    "mg.randint(3, (4,)).double()", "{a}[mg.randperm({a}.shape[0])]",
]  # fmt: skip
VIEWS = [
    "{a}.T", "{a}.transpose(0, -1)", "{a}[0]", "{a}[-1]", "{a}[1:]", "{a}[::2]", "{a}[:2]",
    "{a}[..., 1]", "{a}[..., 1:3]", "{a}[:, ::3]", "{a}[None]", "{a}.unsqueeze(-1)", "{a}[...]",
    "{a}.view(-1)", "{a}.reshape(-1)", "{a}.reshape(-1, 2)", "{a}.flatten()", "{a}.contiguous()",
    "{a}.view({a}.shape[0], 2, 2)", "{a}.expand(2, *{a}.shape)", "{a}.expand_as({b})",
    "{a}.detach()", "{a}.data", "{a}.narrow(-1, 1, 2)", "{a}.permute(1, 2, 0)", "{a}.double()",
]  # fmt: skip
# These fail in a run whose labels are out of range, or whose trip count is 3.
FALLIBLE = [
    "{a}[labels]", "{a}[..., labels]", "{a}.index_select(-1, labels)", "{a}[trips].clone()",
    "{a}.gather(1, labels[:, None])", "F.cross_entropy({a}, labels)", "F.embedding(labels, {a})",
    "{a}.scatter_add(1, labels[:, None], {b})", "{a} * (2 // (trips - 3))",
]  # fmt: skip
WRITES = [
    "{a}.add_({b})", "{a}.mul_({b}.tanh())", "{a}.copy_({b})", "{a}.sub_({b}.mean())",
    "{a}.mul_(0.5)", "{a}.tanh_()", "{a}.clamp_(-0.613, 0.719)", "{a}[0] = {b}", "{a}[1:] = {b}",
    "{a}[..., 1] = {b}.mean()", "{a}[1:] = {a}[:-1]", "{a}.copy_({a}.T)", "{a}[::2] += 0.5",
    "{a}[{a} > 0.137] = -0.5", "{a}.uniform_()", "{a}.copy_({a}.sin() * {b} + 0.5)",
    "{a}[..., :2] = {a}[..., 2:] * 0.5", "{a}.copy_({b}.float())", "{a}.zero_()",
]  # fmt: skip
GRAD_CHANGES = [
    "mg.nn.utils.clip_grad_norm_([w, u, b, c], 0.731)", "{p}.grad = None",
    "{p}.grad = mg.ones_like({p})", "if w.grad is not None: w.grad.mul_(0.5)",
    "if w.grad is not None: table.add_(w.grad.detach().tanh())",
]  # fmt: skip
PREDICATES = [
    "trips > 1",
    "trips == 1",
    "{a}.sum() > 0.137",
    "{a}.mean() < 0.291",
    "mg.rand(()) < 0.5",
]


def _values(rng, *shape):
    return mg.from_numpy(rng.uniform(-1, 1, shape)).clone()


def new_state():
    """The globals of a program. `row` is a view of `table`."""
    rng = np.random.default_rng(0)
    state = {"mg": mg, "F": mg.nn.functional, "__name__": "random_program"}
    for name, shape in zip(PARAMETERS, [(WIDTH, WIDTH), (WIDTH,), (WIDTH,), ()], strict=True):
        state[name] = mg.nn.Parameter(_values(rng, *shape))
    state["table"], state["total"] = _values(rng, WIDTH, WIDTH), _values(rng)
    state["row"] = state["table"][1]
    state["mean"], state["variance"] = _values(rng, WIDTH), _values(rng, WIDTH).exp()
    state["sgd"] = mg.optim.SGD([state["w"], state["u"]], 0.05, momentum=0.9, weight_decay=0.1)
    # With a small eps, Adam would turn the rounding error of a zero gradient into a step.
    state["adam"] = mg.optim.Adam([state["b"], state["c"]], lr=0.05, eps=1e-3)
    return state


@dataclass(frozen=True)
class Call:
    seed: int
    batch: int
    trips: int
    layout: str = "plain"
    bad_label: bool = False

    def arguments(self, x_requires_grad):
        rng, n = np.random.default_rng(self.seed), self.batch
        x, y, wide = _values(rng, n, WIDTH), _values(rng, n, WIDTH), _values(rng, n + 1, 2 * WIDTH)
        x, y = {
            "plain": lambda: (x, y),
            "transposed": lambda: (x.T.contiguous().T, y),
            "strided": lambda: (x, wide[1:, ::2]),
            "same": lambda: (x, x),
            "alias": lambda: (x, x.detach()),
            "overlapping": lambda: (wide[1:, :WIDTH], wide[:-1, :WIDTH]),
            "apart": lambda: tuple(wide.view(-1, WIDTH)[i * n : i * n + n] for i in range(2)),
        }[self.layout]()
        labels = rng.integers(0, WIDTH, n)
        labels[-1:] += 100 * self.bad_label
        return x.requires_grad_(x_requires_grad), y, mg.tensor(labels), mg.tensor(self.trips)


@dataclass
class RandomProgram:
    statements: list[str]
    results: list[str]
    calls: list[Call]
    explicit: bool  # it leaves .grad alone, so a static.Program can hold it
    x_requires_grad: bool

    def source(self):
        lines = [*self.statements, f"return [{', '.join(self.results)}]"]
        return f"def step({', '.join(ARGUMENTS)}):\n" + _indented(lines)


def _indented(lines):
    return textwrap.indent("\n".join(lines), "    ")


@dataclass
class _Scope:
    """The function, or the body of a cond() or while_loop()."""

    probes: list[dict]  # the variables, at each of two batch sizes
    # By float variable, who may change it: "local" (this scope), "state" (only without a history)
    # or None.
    writable: dict[str, str | None]
    depth: int = 0
    statements: list[str] = field(default_factory=list)
    codes: list = field(default_factory=list)


def _run(code, probe, position):
    mg.manual_seed(position)  # so that a statement takes the same branches whenever it is tried
    exec(code, probe)


class _Writer:
    def __init__(self, rng):
        self.rng, self.count = rng, 0
        self.explicit = rng.random() < 0.5
        self.x_requires_grad = not self.explicit and rng.random() < 0.3
        self.idle_optimizers = ["sgd", "adam"]
        self.needed = []  # an Executor runs only what the fetches need, so these are fetched
        writable = dict.fromkeys(["x", "y", *PARAMETERS, "table", "total"], "state")
        if rng.random() < 0.2:
            writable["y"] = "local"
        if rng.random() < 0.15:
            writable["row"] = "state"
        self.top = _Scope(self.new_probes(), writable)
        # Each program favours some kinds of statement, so that those meet each other often.
        kinds = {
            self.compute: 6, self.view: 4, self.write: 4, self.fallible: 1, self.cond: 1,
            self.while_loop: 0.7, self.differentiate: 1, self.train: 1.5 if self.explicit else 4,
            self.normalize: 0.2,
        }  # fmt: skip
        self.kinds = list(kinds)
        self.weights = [weight * rng.choice([0.1, 1, 1, 3]) for weight in kinds.values()]

    def new_probes(self):
        calls = Call(0, 5, 1), Call(1, 7, 2)
        return [
            new_state() | dict(zip(ARGUMENTS, call.arguments(self.x_requires_grad), strict=True))
            for call in calls
        ]

    def name(self, prefix="v"):
        self.count += 1
        return f"{prefix}{self.count}"

    def pick(self, scope, wanted=lambda name: True):
        """A variable, more often a recent one."""
        names = [name for name in scope.writable if wanted(name)] or list(scope.writable)
        return self.rng.choice(names[-4:] if self.rng.random() < 0.5 else names)

    def fill(self, scope, templates, a=None, suffix=""):
        a, b = a or self.pick(scope), self.pick(scope)
        return self.rng.choice(templates).format(a=a, b=b + suffix, dim=self.rng.choice([0, -1]))

    def add(self, scope, statement, made=(), writable="local"):
        code, passed = compile(statement, "<probe>", "exec"), 0
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            for probe in scope.probes:
                _run(code, probe, len(scope.statements))
                passed += 1
        sizes = (probe[name].numel() for name in made for probe in scope.probes)
        if passed == len(scope.probes) and all(0 < size < 500 for size in sizes):
            scope.statements.append(statement)
            scope.codes.append(code)
            scope.writable.update(dict.fromkeys(made, writable))
            return True
        if scope is self.top and (passed or "backward" in statement):  # undo the attempt
            scope.probes = self.new_probes()
            for probe in scope.probes:
                for position, earlier in enumerate(scope.codes):
                    _run(earlier, probe, position)
        return False

    def assign(self, scope, expression, writable="local"):
        name = self.name()
        mode = "with mg.no_grad(): " if self.rng.random() < 0.05 else ""
        return self.add(scope, f"{mode}{name} = {expression}", [name], writable) and name

    def extend(self, scope, count):
        for _ in range(count):
            kind = self.rng.choices(self.kinds, self.weights)[0]
            any(kind(scope) for _ in range(4))

    def compute(self, scope):
        templates = self.rng.choices([UNARY, BINARY, RANDOM], [4, 5, 1])[0]
        return self.assign(scope, self.fill(scope, templates))

    def view(self, scope):
        a = self.pick(scope)
        return self.assign(scope, self.fill(scope, VIEWS, a), scope.writable[a])

    def fallible(self, scope):
        name = self.assign(scope, self.fill(scope, FALLIBLE))
        self.needed += [name] if name and scope is self.top else []
        return name

    def normalize(self, scope):
        expression = f"F.batch_norm({self.pick(scope)}, mean, variance, u, b, {not scope.depth})"
        return self.assign(scope, expression)

    def write(self, scope):
        a = self.pick(scope, scope.writable.get)
        if not scope.writable[a]:
            return False
        is_state = scope.writable[a] == "state"
        quietly = self.rng.random() < (0.6 if is_state else 0.15)
        statement = self.fill(scope, WRITES, a, ".detach()" if is_state and not quietly else "")
        return self.add(scope, "with mg.no_grad(): " * quietly + statement)

    def body(self, scope, parameters, likes):
        """The name and source of a function whose results are shaped like those variables."""
        inner = _Scope(
            [copy.copy(probe) for probe in scope.probes],
            dict.fromkeys(scope.writable) | dict.fromkeys(parameters[1:], "local"),
            scope.depth + 1,
        )
        for probe in inner.probes:
            for parameter, like in zip(parameters[1:], likes, strict=False):
                probe[parameter] = probe[like].clone(memory_format=mg.contiguous_format)
        self.extend(inner, self.rng.randrange(5))
        results = [f"{counter} + 1" for counter in parameters[:1]]
        for like in likes:
            a = self.pick(inner)
            fits = all(probe[a].shape == probe[like].shape for probe in inner.probes)
            results.append(a if fits else f"{like} * {a}.mean().cos()")
        name = self.name("f")
        lines = [*inner.statements, f"return [{', '.join(results)}]"]
        return name, f"def {name}({', '.join(parameters)}):\n{_indented(lines)}\n"

    def control(self, scope, definitions, call, count):
        made = [self.name() for _ in range(count)]
        mode = "with mg.no_grad(): " if self.rng.random() < 0.1 else ""
        added = self.add(scope, f"{definitions}{mode}*_, {', '.join(made)} = {call}", made)
        self.needed += made[:1] if added and scope is self.top else []
        return added

    def cond(self, scope):
        if scope.depth == 2:
            return True
        likes = [self.pick(scope) for _ in range(self.rng.randint(1, 2))]
        (yes, first), (no, second) = (self.body(scope, [], likes) for _ in range(2))
        call = f"mg.cond({self.fill(scope, PREDICATES)}, {yes}, {no})"
        return self.control(scope, first + second, call, len(likes))

    def while_loop(self, scope):
        if scope.depth == 2:
            return True
        likes = [self.pick(scope) for _ in range(self.rng.randint(1, 2))]
        parameters = [self.name("i"), *(self.name() for _ in likes)]
        body, definition = self.body(scope, parameters, likes)
        i, test = parameters[0], self.fill(scope, PREDICATES, parameters[1])
        test = self.rng.choice([f"{i} < trips", f"({i} < 3) & ({test})"])
        start = f"[mg.tensor(0), {', '.join(likes)}]"
        call = f"mg.while_loop(lambda {', '.join(parameters)}: {test}, {body}, {start})"
        return self.control(scope, definition, call, len(likes))

    def tracked(self, scope):
        return self.pick(scope, lambda name: all(p[name].requires_grad for p in scope.probes))

    def loss(self, scope, anchor):
        """It depends on `anchor` whichever branches are taken."""
        terms = [self.tracked(scope) for _ in range(self.rng.randint(1, 2))]
        return " + ".join([f"{term}.sin().sum()" for term in terms] + [f"{anchor}.sum() * 0.1"])

    def differentiate(self, scope):
        if scope.depth:
            return True
        goal = self.rng.choice([*PARAMETERS, self.tracked(scope)])
        option = self.rng.choice(["create_graph", "create_graph", "retain_graph"])
        call = f"mg.autograd.grad({self.loss(scope, goal)}, {goal}, {option}=True)[0]"
        # The layout of a gradient, and what it shares memory with, are not promised.
        return self.assign(scope, f"{call}.clone(memory_format=mg.contiguous_format)")

    def train(self, scope):
        if scope.depth:
            return True
        optimizer = self.rng.choice(self.idle_optimizers or ["sgd"])
        loss, choice = self.loss(scope, "w" if optimizer == "sgd" else "b"), self.rng.random()
        if self.explicit or choice < 0.1:
            update = f"{optimizer}.minimize({loss})"
        elif choice < 0.35:
            update = f"{optimizer}.step()"
        elif choice < 0.5:
            parameter = self.rng.choice(PARAMETERS)
            return self.add(scope, self.rng.choice(GRAD_CHANGES).format(p=parameter))
        elif choice < 0.6:
            return self.add(scope, f"{optimizer}.zero_grad({self.rng.random() < 0.6})")
        else:
            return self.add(scope, f"({loss}).backward(retain_graph={self.rng.random() < 0.7})")
        if not self.idle_optimizers:
            return True
        if added := self.add(scope, update):
            self.idle_optimizers.remove(optimizer)
        return added

    def calls(self):
        rng = self.rng
        layouts = ["plain"] * 6 + ["transposed", "strided", "same", "alias", "overlapping", "apart"]
        batch = rng.choice([0, 1, 2, 3, 4, 4, 5, 5, 7, 7, 8, 67, 531])
        # Kinds of call come back, so that traces and plans are used again.
        kinds = [(batch, rng.choice(layouts)), (rng.choice([batch, 5, 6]), rng.choice(layouts))]
        return [
            Call(rng.randrange(1000), batch, rng.randrange(4), layout, rng.random() < 0.15)
            for batch, layout in rng.choices(kinds, k=5)
        ]


def random_program(seed, length):
    rng = random.Random(seed)
    writer = _Writer(rng)
    writer.extend(writer.top, length)
    names = [writer.pick(writer.top) for _ in range(3)] + writer.needed * writer.explicit
    # A compiled call whose results need a gradient is interpreted, and so skips the passes.
    suffix = ".detach()" if rng.random() < 0.85 else ""
    return RandomProgram(
        writer.top.statements,
        [name + suffix for name in names],
        writer.calls(),
        writer.explicit,
        writer.x_requires_grad,
    )
