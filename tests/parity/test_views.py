"""Random sequences of views, indexing and writes give PyTorch's values, strides and gradients."""

import random

import numpy as np
import pytest
import torch

import minigrad


def basic_key(rng, shape):
    parts = []
    for size in shape[: rng.randint(0, len(shape))]:
        if rng.random() < 0.1:
            parts.append("None")
        start = rng.randrange(-size, size)
        parts.append(rng.choice([":", ":", f"{start}", f"{start}:", "::2", f":{start % size + 1}"]))
    return ", ".join([*parts, "..."])


def fancy_key(rng, shape):
    """Positions are distinct, since which of two writes to one element wins is not defined."""
    dims = rng.sample(range(len(shape)), rng.randint(1, min(2, len(shape))))
    count = rng.randint(1, min(shape[d] for d in dims))
    parts = [":"] * len(shape)
    for d in dims:
        parts[d] = str([i - rng.choice([0, shape[d]]) for i in rng.sample(range(shape[d]), count)])
    if len(dims) == 1 and rng.random() < 0.3:
        parts[dims[0]] = (
            f"m.tensor({[i == 0 or rng.random() < 0.5 for i in range(shape[dims[0]])]})"
        )
    return ", ".join(parts) + ","


def next_line(rng, t):
    """A statement that adds a tensor to the list `t`, or changes one."""
    i = rng.randrange(len(t))
    x, shape, other = f"t[{i}]", tuple(t[i].shape), f"t[{rng.randrange(len(t))}]"
    key, rank = basic_key(rng, shape), len(shape)
    number = rng.choice([f"({other}.mean().sin())", "w", "0.5"])
    made = [
        f"{x}[{key}]",
        f"{x}[{key}]",
        f"{x}.permute({rng.sample(range(rank), rank)})",
        f"{x}.unsqueeze({rng.randint(0, rank)})",
        f"{x}.squeeze()",
        f"{x}.reshape(-1)",
        f"{x}.view(-1)",
        f"{x}.reshape({shape[::-1]})",
        f"{x}.contiguous()",
        f"{x}.clone()",
        f"{x} + {number}",
        f"{x}.expand(2, *{shape}).sum(0)",
    ]
    changes = [
        f"{x}.add_({number})",
        f"{x}.mul_(0.5)",
        f"{x}[{key}] *= w",
        f"{x}[{key}] -= {number}",
        f"{x}[{key}] = {number}",
        f"{x}.copy_({x}.clone().cos())",
        f"{x}.sin_()",
        f"{x}.clamp_(max=0.3)",
        f"{x}[{x} > 0.2] = {number}",
    ]
    if rank:
        made.append(f"{x}[{fancy_key(rng, shape)}].contiguous()")
        changes += [f"{x}[{fancy_key(rng, shape)}] {op} {number}" for op in ("=", "+=")]
    if rank > 1:
        dims = rng.sample(range(rank), 2)
        made.append(f"{x}.diagonal({rng.randrange(1 - shape[dims[0]], shape[dims[1]])}, *{dims})")
    if 0 < rank < 5:
        dim = rng.randrange(rank)
        size = rng.randint(1, shape[dim])
        made.append(f"{x}.unfold({dim}, {size}, {size + rng.randint(0, 1)})")
    return f"t.append({rng.choice(made)})" if rng.random() < 0.55 else rng.choice(changes)


def start(m):
    values = np.random.default_rng(0).normal(size=(2, 3, 4))
    p, w = m.tensor(values, requires_grad=True), m.tensor(0.7, dtype=m.float64, requires_grad=True)
    return {"m": m, "p": p, "w": w, "t": [p.clone(), m.tensor(values[0].T.copy())]}


def observe(x):
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return tuple(x.shape), strides, x.requires_grad


def gradients(scope, through_backward):
    m, leaves = scope["m"], [scope["p"], scope["w"]]
    loss = sum((x * (i + 1)).sin().sum() for i, x in enumerate([*scope["t"], *leaves]))
    if through_backward:
        loss.backward()
        return [leaf.grad for leaf in leaves]
    first = m.autograd.grad(loss, leaves, create_graph=True)
    return [*first, *m.autograd.grad(sum(g.square().sum() for g in first), leaves)]


@pytest.mark.parametrize("batch", range(10))
def test_random_sequences(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        rng, ours, theirs, lines = random.Random(seed), start(minigrad), start(torch), []
        for _ in range(14):
            lines.append(next_line(rng, theirs["t"]))
            try:
                exec(lines[-1], theirs)
            except RuntimeError as error:
                refused = lines.pop()
                # PyTorch mistakes some views for leaves once their base has got its first history.
                if "a leaf Variable" not in str(error):
                    with pytest.raises(RuntimeError, match="cannot be viewed"):
                        exec(refused, ours)
                exec("\n".join(lines), theirs := start(torch))
            else:
                exec(lines[-1], ours)
        assert list(map(observe, ours["t"])) == list(map(observe, theirs["t"])), lines
        results = [[*scope["t"], *gradients(scope, seed % 2)] for scope in (ours, theirs)]
        for a, b in zip(*results, strict=True):
            np.testing.assert_allclose(a.tolist(), b.tolist(), 1e-9, 1e-9, err_msg="\n".join(lines))
