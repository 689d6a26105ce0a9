"""Which tensors the optimizers train, by name, so that a resumed run can form the same groups."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from minigrad._C import Tensor
from minigrad.optim import Optimizer

if TYPE_CHECKING:
    from minigrad.train._fit import Fit

Names = list[list[list[str]]]  # by optimizer and group


def trained(fit: Fit) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By name, the module's parameters, and the other tensors that its optimizers change."""
    own: dict[str, Tensor] = dict(fit.run.module.named_parameters())
    known = set(own.values())
    others = dict.fromkeys(p for each in fit.optimizers for p in each._parameters())
    return own, {f"tensor {i}": p for i, p in enumerate(p for p in others if p not in known)}


def names(fit: Fit) -> Names:
    name_of = {tensor: name for part in trained(fit) for name, tensor in part.items()}
    return [
        [[name_of[tensor] for tensor in group["params"]] for group in each.param_groups]
        for each in fit.optimizers
    ]


def form(fit: Fit, wanted: Names, states: list[dict[str, Any]]) -> None:
    """Add, change and drop groups. New ones take their settings from the optimizers' `states`."""
    own, others = trained(fit)
    tensors = own | others
    if missing := [n for groups in wanted for group in groups for n in group if n not in tensors]:
        raise ValueError(f"fit: the checkpoint's optimizers train {missing}, which do not exist")
    for optimizer, now, groups, state in zip(
        fit.optimizers, names(fit), wanted, states, strict=True
    ):
        if now == groups:
            continue
        del optimizer.param_groups[len(groups) :]
        for group, members in zip(optimizer.param_groups, groups, strict=False):
            group["params"] = [tensors[name] for name in members]
        for index in range(len(optimizer.param_groups), len(groups)):
            saved = state["param_groups"][index]
            left_out = ("schedule", "lr") if "schedule" in saved else ()
            settings = {key: value for key, value in saved.items() if key not in left_out}
            optimizer.add_param_group({**settings, "params": [tensors[n] for n in groups[index]]})


def lacks_tensors(fit: Fit, checkpoint: dict[str, Any]) -> bool:
    states = checkpoint["optimizer_states"]
    saved = sum(len(group["params"]) for each in states for group in each.get("param_groups", ()))
    return saved > sum(len(each._parameters()) for each in fit.optimizers)


def add_the_rest(fit: Fit, checkpoint: dict[str, Any]) -> None:
    """If a file has one more group and no names, it can only be all else that learns."""
    if not lacks_tensors(fit, checkpoint):
        return
    fit.switches.load_state_dict(checkpoint["switches"])
    wanted, states = names(fit), checkpoint["optimizer_states"]
    taken = {name for groups in wanted for group in groups for name in group}
    rest = [name for name, p in trained(fit)[0].items() if p.requires_grad and name not in taken]
    missing = [
        (groups, len(saved["params"]))
        for groups, state in zip(wanted, states, strict=False)
        for saved in state["param_groups"][len(groups) :]
    ]
    if [count for _, count in missing] != [len(rest)]:
        raise ValueError(
            "fit: the checkpoint's optimizers have more parameters, and it does not say which. "
            "Add their groups in on_train_start, in the order in which the run did"
        )
    missing[0][0].append(rest)
    form(fit, wanted, states)


@contextlib.contextmanager
def added_once(optimizers: list[Optimizer]) -> Iterator[None]:
    """A hook that runs again may add a group that the checkpoint has already brought back."""

    def add(optimizer: Optimizer, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        members = [given] if isinstance(given, Tensor) else list(given)
        tensors = {each[1] if isinstance(each, tuple) else each for each in members}
        if not tensors.issubset(optimizer._parameters()):
            if isinstance(given, Iterator):
                param_group = {**param_group, "params": members}
            type(optimizer).add_param_group(optimizer, param_group)

    for optimizer in optimizers:
        vars(optimizer)["add_param_group"] = functools.partial(add, optimizer)
    try:
        yield
    finally:
        for optimizer in optimizers:
            vars(optimizer).pop("add_param_group", None)
