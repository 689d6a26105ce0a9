"""The type stub that cmake/stub.py writes, against the module that it describes."""

import ast
import builtins
import inspect
import runpy
import types
from pathlib import Path

import pytest

import minigrad
from minigrad import _C, Tensor
from minigrad._system.lacking import present

CMAKE = Path(__file__).parents[1] / "cmake"


def declarations(body):
    """The statements for each name. An alias has those of its original."""
    found = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.setdefault(node.name, []).append(node)
        elif isinstance(node, ast.AnnAssign):
            found[node.target.id] = [node]
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
            found |= {target.id: found[node.value.id] for target in node.targets}
    return found


@pytest.fixture(scope="module")
def stub():
    return declarations(ast.parse(runpy.run_path(CMAKE / "stub.py")["stub"]()).body)


@pytest.fixture(scope="module")
def methods(stub):
    return declarations(stub["Tensor"][0].body)


def text_of(declaration):
    (node,) = declaration
    text = f"({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    for module in "builtins.", "collections.abc.", "_C.":
        text = text.replace(module, "")
    return text


def test_it_declares_what_the_module_has_and_nothing_else(stub):
    assert stub.keys() == {name for name in vars(_C) if not name.startswith("__")}


def test_each_class_declares_what_it_has_and_nothing_else(stub):
    left_out = set()
    for name, (node, *_) in stub.items():
        if isinstance(node, ast.ClassDef) and name != "_FreeDim":  # which passes for an int
            cls, declared = getattr(_C, name), declarations(node.body).keys()
            assert declared <= vars(cls).keys()
            own = {
                member for member in present(cls, vars(cls)) if not hasattr(cls.__base__, member)
            }
            left_out |= {f"{name}.{member}" for member in own - declared}
    # Python and pybind11 add these themselves; pickle does so when it first meets the class.
    python = "__module__", "__dict__", "__weakref__", "__slotnames__", "_pybind11_conduit_v1_"
    assert {name for name in left_out if not name.endswith(python)} == {
        "Size.__radd__",
        "Tensor.__array_priority__",
        "Tensor.__delitem__",  # which only raises
        "Tensor.__rdiv__",
        "Tensor.__rmatmul__",
        "Tensor.__torch_function__",
        "Tensor._grad",
        "dtype.__numpy_dtype__",
        "dtype.dtype",
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp_", "(self, /) -> Tensor"),
        ("flatten", "(self, start_dim: int=0, end_dim: int=-1) -> Tensor"),
        ("squeeze", "(self, dim: int | Sequence[int] | None=None) -> Tensor"),
        ("subtract", "(self, other: Tensor | float, *, alpha: float=1) -> Tensor"),
        ("cumsum", "(self, dim: int, *, dtype: dtype | None=None) -> Tensor"),
        ("cumsum_", "(self, dim: int, *, dtype: dtype | None=None) -> Tensor"),
        ("transpose_", "(self, dim0: int, dim1: int) -> Tensor"),
        ("chunk", "(self, chunks: int, dim: int=0) -> tuple[Tensor, ...]"),
    ],
)
def test_methods_have_exact_types(methods, name, expected):
    assert text_of(methods[name]) == expected


def test_a_public_native_function_takes_no_argument_of_any_type(stub):
    public = [name for name in stub if getattr(minigrad, name, None) is getattr(_C, name)]
    texts = [text_of(stub[name]) for name in public if isinstance(stub[name][0], ast.FunctionDef)]
    assert text_of(stub["cat"]) == "(tensors: Sequence[Tensor], dim: int=0) -> Tensor"
    assert [text for text in texts if "Any" in text or "arg0" in text] == []


BY_HAND = declarations(
    declarations(ast.parse((CMAKE / "undescribed.pyi").read_text()).body)["Tensor"][0].body
)
ATTRIBUTES = [n for n in BY_HAND if isinstance(vars(Tensor).get(n), types.GetSetDescriptorType)]


def is_of(value, annotation):
    names = {"builtins": builtins, "_C": _C, "Tensor": Tensor, "Size": _C.Size}
    kind = eval(ast.unparse(annotation).partition("[")[0], names)
    return value is None if kind is None else isinstance(value, kind)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_is_as_declared_by_hand(name):
    (node,) = BY_HAND[name]
    x = minigrad.ones(1)
    value = getattr(x, name)
    if isinstance(node, ast.AnnAssign):
        assert is_of(value, node.annotation)
        setattr(x, name, value)
    else:
        assert is_of(value, node.returns)
        with pytest.raises(AttributeError):
            setattr(x, name, value)


@pytest.mark.parametrize("name", sorted(BY_HAND.keys() - {*ATTRIBUTES, "__new__"}))
def test_a_method_is_as_declared_by_hand(name):
    for node in BY_HAND[name]:
        x = minigrad.ones(1, dtype=minigrad.float32 if "truediv" in name else minigrad.int64)
        real = inspect.signature(getattr(x, name)).parameters
        named, defaults = node.args.args, [ast.literal_eval(d) for d in node.args.defaults]
        if len(named) > 1:
            assert [parameter.arg for parameter in named[1:]] == list(real)
        assert defaults in ([], [parameter.default for parameter in real.values()])
        required = (node.args.posonlyargs + named)[1 : -len(defaults) or None]
        operands = [0 if parameter.arg in ("dim", "key") else x.clone() for parameter in required]
        assert is_of(getattr(x, name)(*operands), node.returns)
