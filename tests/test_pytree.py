"""Nested containers as leaves and a structure."""

from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest

import minigrad
from minigrad.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

Point = namedtuple("Point", "x y")


def test_a_tree_is_rebuilt_with_its_types_and_order():
    size = minigrad.Size([2])
    tree = {"b": [1, (None,)], "a": Point(size, OrderedDict(z="ab")), 3: deque([4], 2), 4: []}
    leaves, spec = tree_flatten([tree, defaultdict(list, k=5)])
    assert leaves == [1, None, size, "ab", 4, 5]
    assert repr(tree_unflatten(leaves, spec)) == repr([tree, defaultdict(list, k=5)])
    assert spec == tree_flatten(tree_unflatten(range(6), spec))[1] != tree_flatten(tree)[1]
    with pytest.raises(ValueError, match="expected 6 leaves, got 5"):
        tree_unflatten(leaves[1:], spec)


def test_tree_map_pairs_leaves_by_key():
    assert tree_map(pow, {"a": 2, "b": [3]}, {"b": [2], "a": 5}) == {"a": 32, "b": [9]}
    assert tree_leaves([[1], (2,)], is_leaf=lambda x: type(x) is tuple) == [1, (2,)]
    with pytest.raises(ValueError, match="expected a list"):
        tree_map(pow, [1, 2], [1])
