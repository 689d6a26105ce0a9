"""A damaged model is refused when it is loaded, or fails as a model with a mistake would."""

import contextlib
import copy
import io
import random

import pytest
from static import saved_models as models
from static.saved_models import FIXTURES, instructions, opened, rewrite

import minigrad as mg
from minigrad import nn, static
from minigrad.static._files import STORED


def saved(model, *examples, **options):
    static.save_inference_model(file := io.BytesIO(), examples, model, **options)
    return opened(io.BytesIO(file.getvalue()))


def reloaded(content, graph):
    rewrite(file := io.BytesIO(), content, graph)
    return static.load_inference_model(io.BytesIO(file.getvalue()), static.Executor())


def nested(depth):
    size = ["size", "x", 0]
    for _ in range(depth):
        size = ["floordiv", size, 2]
    return size


def power_of_a_sum():
    terms = [["floordiv", ["size", "x", 0], n] for n in range(2, 12)]
    return ["mul", *[["add", *terms]] * 30]


def sliced(**changes):
    return {"attrs": {"dim": 1, "start": 0, "length": 2, "step": 1} | changes}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[({"op": op}, "no such operation") for op in ("emit", "host_call", "sgd", "as_strided")],
        ({"op": "gate"}, "no such operation"),  # only version 1 may hold it
        ({"inputs": []}, "expected 1 inputs, got 0"),
        ({"inputs": [None]}, "'input' is missing"),
        ({"inputs": [1]}, "value 1 is not defined"),
        ({"outputs": [0]}, "defined twice"),
        ({"outputs": []}, "declares 0 values"),
        ({"attrs": {"dim": 1}}, "'start' is missing"),
        (sliced(dim=2), "dim=2 does not fit an input of 2 dimensions"),
        (sliced(dim=[0, 1]), r"dim cannot be \[0, 1\]"),
        (sliced(step=0), "expected step between 1 and"),
        (sliced(step=1.0), "step cannot be 1.0"),
        (sliced(start=3), "do not fit in dimension 1"),
        (sliced(length=3), "is declared as"),
        (sliced(length=["size", "y", 0]), "corrupt"),
        (sliced(start=nested(200)), "nests more than"),
        (sliced(start=power_of_a_sum()), "grown beyond"),
        (sliced(eps=1.0), "unknown attributes"),
    ],
)
def test_a_bad_instruction_is_named(change, message):
    content, graph = saved(lambda x: x[:, :2], mg.ones(1, 4))
    (at,) = graph["code"]
    at.update(change)
    with pytest.raises(ValueError, match=message):
        reloaded(content, graph)


def test_an_object_with_a_great_many_keys_is_refused_at_once():
    content, graph = saved(mg.sin, mg.ones(1))
    with pytest.raises(ValueError, match="corrupt"):
        reloaded(content, dict.fromkeys(map(str, range(10**5))) | graph)


def test_a_free_size_takes_the_branch_of_an_integer():
    def double(x):
        return x * (2 if isinstance(x.shape[0], int) else 1)

    program, _, fetches = reloaded(*saved(double, mg.ones(1)))
    assert static.Executor().run(program, {"x": mg.ones(2)}, fetches)[0].tolist() == [2, 2]


def test_control_flow_has_scopes_and_a_deepest_level():
    def deep(x, depth):
        return mg.cond(x.sum(), lambda: deep(x, depth - 1), lambda: -x) if depth else x + 1

    content, graph = saved(deep, mg.ones(1), 16)
    graph["outputs"] = graph["code"][-1]["bodies"][1]["outputs"]
    with pytest.raises(ValueError, match="is not defined here"):
        reloaded(content, graph)
    with pytest.raises(ValueError, match="nests more than 16 deep"):
        saved(deep, mg.ones(1), 17)


def test_loading_allocates_nothing_for_a_huge_result():
    content, graph = saved(lambda x: mg.zeros(3), mg.ones(1))
    graph["code"][0]["attrs"]["shape"] = graph["values"][graph["outputs"][0]]["shape"] = [2**60]
    program, _, fetches = reloaded(content, graph)
    with pytest.raises(RuntimeError):
        static.Executor().run(program, {}, fetches)


NUMBERS = [-2, -1, 0, 1, 2, 3, 4, 5, 8, 2**29 - 1, 2**31, 2**40, 2**62, -(2**62), 2**63 - 1]
ODD = [None, True, 0.5, -1.0, float("nan"), float("inf"), 1e300, 2**64, "", [], {}, ["add"]]
SIZES = [["size", "x", 0], nested(1), ["mul", -1, ["size", "x", 0]], ["max", nested(1), 2]]
DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def mutate(graph, rng, numbers=NUMBERS):
    """One change that keeps the file readable, so that it gets as far as the checker."""
    at, values = rng.choice(list(instructions(graph))), range(len(graph["values"]))
    kind = rng.choice(["op", "dtype", "grad", "value", "outputs", *["attrs", "inputs"] * 4])
    choices = values if kind in ("inputs", "outputs") else numbers + SIZES
    new = [rng.choice(ODD if rng.random() < 0.1 else choices)]
    if kind == "op":  # one that takes the same attributes gets furthest
        alike = [x["op"] for x in instructions(graph) if x["attrs"].keys() == at["attrs"].keys()]
        at["op"] = rng.choice(rng.choice([alike, sorted(STORED)]))
    elif kind == "grad":
        at["grad"] = not at["grad"]
    elif kind == "dtype":
        at["attrs"]["dtype"] = rng.choice(DTYPES)
    elif kind == "attrs":
        name = rng.choice([*at["attrs"]] or ["dim"])
        if isinstance(at["attrs"].get(name), list):
            change_one(at["attrs"][name], new, rng)
        else:
            (at["attrs"][name],) = new
    else:
        change_one(
            graph["values"][rng.choice(values)]["shape"] if kind == "value" else at[kind], new, rng
        )


def change_one(items, new, rng):
    position, how = rng.randrange(len(items) or 1), rng.random()
    items[position : position + (how > 0.1)] = new * (how < 0.9)


def loosened(graph):
    """With a free formula for each size, a changed shape gets past the comparison and runs."""
    given = {*graph["feeds"].values()}
    for number, value in enumerate(graph["values"]):
        if number not in given:
            value["shape"] = [["size", "x", 0]] * len(value["shape"])
    return graph


def subjects():
    mg.manual_seed(0)
    layers, feed = models.Layers(), models.inputs(3)
    functions = [
        lambda x, labels, images: models.arranging(x, labels),
        lambda x, labels, images: models.drawing(x),
        lambda x, labels, images: layers(images, x),
        lambda x, labels, images: models.differentiating(x, nn.Tanh()),
    ]
    return [saved(function, *feed.values()) for function in functions], feed


@pytest.mark.parametrize("subject", range(4))
def test_a_changed_graph_is_refused_or_runs_safely(subject):
    files, feed = subjects()
    (content, graph), rng, outcomes = files[subject], random.Random(subject), set()
    for _ in range(120):
        mutate(changed := loosened(copy.deepcopy(graph)), rng, NUMBERS[:9])
        try:
            program, _, fetches = reloaded(content, changed)
        except ValueError:
            outcomes.add("refused")
            continue
        # A changed loop need not end.
        if not any(at["op"] == "while_loop" for at in instructions(changed)):
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
                static.Executor().run(program, feed, fetches, return_numpy=False)
        outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


@pytest.mark.parametrize("name", ["model-1", "state-1"])
def test_changed_bytes_are_refused_or_harmless_even_without_the_checksum(name):
    data = (FIXTURES / f"{name}.safetensors").read_bytes()
    data = data.replace(b"minigrad.crc32", b"minigrad.other")
    rng, program, refused = random.Random(0), models.Training().main, 0
    described = 8 + int.from_bytes(data[:8], "little") if name == "state-1" else len(data)
    for _ in range(60):
        changed = bytearray(data)
        changed[rng.randrange(described)] = rng.choice(b'0123456789-[]",ae\xff')
        file = io.BytesIO(changed)
        try:
            static.load(program, file) if name == "state-1" else static.load_inference_model(file)
        except ValueError:
            refused += 1
    assert refused > 30
