"""Lists and dicts of modules and of parameters."""

import copy

import pytest

import minigrad as m
from minigrad import nn


def test_containers_index_slice_and_grow():
    layers = [nn.ReLU(), nn.Tanh(), nn.Sigmoid()]
    chain, listed = nn.Sequential(*layers), nn.ModuleList(layers)
    assert chain[-1] is listed[2] is layers[2]
    assert list(chain[1:].append(layers[0])) == [*layers[1:], layers[0]]
    assert list(listed[::2]) == layers[::2]
    assert list(listed.extend(listed)) == layers * 2
    with pytest.raises(IndexError, match="3 entries"):
        chain[3]


def test_a_subclass_with_its_own_constructor_can_be_sliced_and_added():
    class Block(nn.Sequential):
        def __init__(self, width):
            super().__init__(nn.Linear(width, width), nn.ReLU())

    assert len(Block(2)[:1] + Block(2)) == len(Block(2) + Block(2)[1:]) == 3


@pytest.mark.parametrize("change", ["c.insert(0, 3)", "c.extend([nn.ReLU(), 3])", "del c[5]"])
def test_a_refused_change_changes_nothing(change):
    c = nn.Sequential({"first": nn.Tanh()})
    with pytest.raises((TypeError, IndexError)):
        exec(change, {"c": c, "nn": nn})
    assert list(dict(c.named_children())) == ["first"]


def test_a_dict_of_modules_counts_by_identity():
    model = nn.Sequential(nn.ModuleDict(), nn.ModuleDict())
    assert model[0] != model[1] and len(set(model.modules())) == 3


def test_a_dict_of_parameters():
    table = nn.ParameterDict({"b": m.ones(1), "a": m.zeros(2)})
    assert table.setdefault("a", m.ones(5)) is table.a is table.get("a")
    assert table.setdefault("c", m.ones(5)) is table.c
    assert list(copy.deepcopy(table).state_dict()) == ["a", "b", "c"]
    assert table.popitem()[0] == "c" and "c" not in table and not hasattr(table, "c")
    with pytest.raises(TypeError, match="expected a tensor"):
        table["d"] = 3


def test_a_compiled_model_sees_edits_to_its_containers():
    chain = nn.Sequential(nn.ReLU(), nn.Identity())
    run, x = m.compile(chain), m.tensor([-1.0])
    assert run(x) == 0
    del chain[0]
    assert run(x) == -1
    chain.insert(0, nn.Tanh())
    assert run(x) == x.tanh()
