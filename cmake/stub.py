"""Write the type stub of the native module: `python cmake/stub.py FOLDER`.

FOLDER is a built `minigrad` package, and gets the file `_C.pyi`. Native functions have their types
in the line that pybind11 puts first in a docstring. The members that the package attaches in
Python have annotations. What has neither is declared in `undescribed.pyi`, which is copied.
"""

import ast
import builtins
import importlib
import inspect
import re
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BY_HAND = Path(__file__).with_name("undescribed.pyi")

# From the spellings of pybind11 2.13 and 3, and of Python 3.10 to 3.14, to one that mypy accepts.
SPELLINGS = {
    r"(typing\.)?SupportsInt( \| typing\.SupportsIndex)?": "int",
    r"(typing\.)?SupportsFloat( \| typing\.SupportsIndex)?": "float",
    r"\bNoneType\b": "None",
    r"(?<![\w.])(Any|NoReturn|Optional|Union)\b": r"typing.\1",
    r"(?<![\w.])(Callable|Sequence)\b": r"collections.abc.\1",
    r"\b(list|frozenset)\b(?!\[)": r"\1[typing.Any]",
    r"\btuple\b(?!\[)": "tuple[typing.Any, ...]",
    r"\bdict\b(?!\[)": "dict[typing.Any, typing.Any]",
    r"\bCallable\b(?!\[)": "Callable[..., typing.Any]",
    r"\bminigrad\.(_C\.)?(?=(Tensor|Size|dtype|device|_[A-Z]\w*)\b)": "",
    # Tensor has members of these names.
    r"(?<![\w.])(dtype|device)\b": r"_C.\1",
    r"\bnumpy\.": "np.",
}


def spelled(annotation: str) -> ast.expr:
    for pattern, replacement in SPELLINGS.items():
        annotation = re.sub(pattern, replacement, annotation)
    # Some built-in types are hidden too, as by Tensor.float.
    native = importlib.import_module("minigrad._C")
    for name in vars(builtins).keys() & {*vars(native), *vars(native.Tensor)}:
        annotation = re.sub(rf"(?<![\w.]){name}\b", f"builtins.{name}", annotation)
    return ast.parse(annotation, mode="eval").body


def parsed(signature: str) -> ast.FunctionDef:
    (definition,) = ast.parse(f"def _{signature}: ...").body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def parameters(definition: ast.FunctionDef) -> list[ast.arg]:
    return [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]


def from_docstring(function: Any) -> ast.FunctionDef | None:
    line = re.match(r"\w*(\(.*\) -> .*)", function.__doc__ or "")
    if not line:
        return None
    definition = parsed(re.sub(r"\bobject\b", "Any", line[1]))  # a handle says nothing of its type
    for parameter in parameters(definition):
        annotation = ast.unparse(parameter.annotation or ast.Name("Any"))
        # The casters of lists take tuples too.
        parameter.annotation = spelled(re.sub(r"^list\[", "Sequence[", annotation))
    definition.returns = spelled(ast.unparse(definition.returns or ast.Name("Any")))
    args = definition.args
    if any(parameter.arg == "arg0" for parameter in args.args):  # bound without names
        args.posonlyargs, args.args = args.args, []
    return definition


def from_annotations(function: Any) -> ast.FunctionDef | None:
    signature = inspect.signature(function, eval_str=True)
    if signature.return_annotation is signature.empty:
        return None

    def written(hint: Any) -> ast.expr:
        is_class = isinstance(hint, type) and not typing.get_origin(hint)
        name = f"{hint.__module__}.{hint.__qualname__}" if is_class else repr(hint)
        return spelled(name.removeprefix("builtins."))

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        is_literal = isinstance(parameter.default, int | float | str | None)
        default = parameter.default if is_literal or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    plain = inspect.Signature([bare(parameter) for parameter in signature.parameters.values()])
    definition = parsed(str(plain).replace("=Ellipsis", "=..."))
    for parameter in parameters(definition):
        parameter.annotation = written(signature.parameters[parameter.arg].annotation)
    definition.returns = written(signature.return_annotation)
    return definition


def declaration(name: str, member: Any, owner: Any) -> list[str]:
    """The lines for a function or property; none if it does not tell its types."""
    function = inspect.unwrap(member.fget if isinstance(member, property) else member)
    is_python = inspect.isfunction(function)
    if is_python and list(inspect.signature(function).parameters) == ["self", "args", "kwargs"]:
        # An in-place method passes its arguments on to the one that it is made from.
        return declaration(name, getattr(owner, function.__name__.removesuffix("_")), owner)
    definition = (from_annotations if is_python else from_docstring)(function)
    if definition is None or definition.returns is None:
        return []
    if isinstance(member, property) and member.fset:
        return [f"{name}: {ast.unparse(definition.returns)}"]
    if isinstance(owner, type):
        (definition.args.posonlyargs or definition.args.args)[0] = ast.arg("self")
    line = f"def {name}({ast.unparse(definition.args)}) -> {ast.unparse(definition.returns)}: ..."
    return ["@property", line] if isinstance(member, property) else [line]


def declared_names(body: list[ast.stmt]) -> set[str]:
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in (part for statement in body for part in ast.iter_child_nodes(statement)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def members(owner: Any, declared: set[str]) -> Iterator[str]:
    """The lines for what a module or class has, and neither inherits nor has declared by hand."""
    is_class = isinstance(owner, type)
    for name, member in vars(owner).items():
        if name in declared or (is_class and name != "__init__" and hasattr(owner.__base__, name)):
            continue
        if isinstance(member, type):
            bases = [base.__name__ for base in member.__bases__ if "pybind11" not in base.__name__]
            yield f"class {name}({', '.join(bases)}):"
            yield from list(members(member, set())) or ["    ..."]
        elif callable(member) or isinstance(member, property):
            yield from ("    " * is_class + line for line in declaration(name, member, owner))
        elif not is_class and not name.startswith("__"):
            yield f"{name}: {ast.unparse(spelled(type(member).__name__))}"


def stub() -> str:
    native = importlib.import_module("minigrad._C")
    lines, by_hand = BY_HAND.read_text().splitlines(), ast.parse(BY_HAND.read_text()).body
    for node in reversed(by_hand):
        if isinstance(node, ast.ClassDef):
            end = node.end_lineno
            lines[end:end] = members(getattr(native, node.name), declared_names(node.body))
    text = "\n".join([*lines, *members(native, declared_names(by_hand)), ""])
    used = set(re.findall(r"\b(minigrad[\w.]*)\.\w", text))
    imports = ", ".join(["import collections.abc", "numpy as np", "typing", *sorted(used)])
    return f"# Written by cmake/stub.py at each build. Do not edit.\n{imports}\n{text}"


if __name__ == "__main__":
    package = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(package.parent))
    (package / "_C.pyi").write_text(stub())
