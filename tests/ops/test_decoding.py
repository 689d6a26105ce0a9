"""What decoding one token at a time needs: a cache that is not copied, and loops for few rows."""

import copy
import pickle

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.testing import assert_close


def grown(steps=3, shape=(2, 3, 100, 64), dim=2):
    """A cache, and its values as an array."""
    mg.manual_seed(0)
    cache = mg.randn(shape)
    expected = np.array(cache.tolist(), np.float32)
    for _ in range(steps):
        new = mg.randn(*shape[:dim], 1, *shape[dim + 1 :])
        cache, expected = mg.cat([cache, new], dim), np.concatenate([expected, new.numpy()], dim)
    return cache, expected


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cache_is_not_copied_at_each_token(compiled):
    def step(cache, new):
        cache = mg.cat([cache, new], 2)
        return cache, F.scaled_dot_product_attention(new, cache, cache) + new @ cache.mT @ cache

    run = mg.compile(step, dynamic=True) if compiled else step
    caches, before = [grown()[0]], mg._C._memory_use()[0]
    for _ in range(30):
        cache, y = run(caches[-1], new := mg.randn(2, 3, 1, 64))
        caches.append(cache)
    assert mg._C._memory_use()[0] - before < 3 * cache.nbytes
    assert_close(y, step(caches[-2].clone(), new)[1])


@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 100, 64), 2), ((70, 500), 0), ((8, 5000), 1)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x,
        lambda x: x.reshape(-1)[5:-9:3] * 2,
        lambda x: x.swapaxes(0, -1)[1:] + 1,
        lambda x: x[1:, 2:].sum(0),
        lambda x: (
            x.reshape(2, -1).max(-1)[0] if isinstance(x, mg.Tensor) else x.reshape(2, -1).max(-1)
        ),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
    ],
)
def test_it_reads_like_any_tensor(shape, dim, use):
    cache, expected = grown(70, shape, dim)
    assert cache.is_contiguous() and cache.storage_offset() == 0
    np.testing.assert_allclose(use(cache).numpy(), use(expected), atol=1e-4)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.zero_(),
        lambda x: x.view(-1)[::2].fill_(0),
        lambda x: x.numpy().fill(0),
        lambda x: np.from_dlpack(x).fill(0),
        lambda x: x.share_memory_().zero_(),
        lambda x: x.copy_(x.flip(2)),
        lambda x: mg.compile(lambda x: x.mul_(0))(x),
    ],
)
@pytest.mark.parametrize("which", range(3))
def test_each_result_has_elements_of_its_own(write, which):
    old, values = grown()
    parts = mg.ones(2, 3, 1, 64), -mg.ones(2, 3, 2, 64)  # two beams from one prefix
    tensors = [old, *(mg.cat([old, part], 2) for part in parts)]
    arrays = [values, *(np.concatenate([values, part.numpy()], 2) for part in parts)]
    write(tensors[which])
    longer = mg.cat([tensors[which], parts[0]], 2)
    assert mg.equal(longer[:, :, :-1], tensors[which])
    for i, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
        assert np.array_equal(tensor.numpy(), array) == (i != which)


@pytest.mark.parametrize("mask_shape", [None, (9,), (2, 1, 1, 9), (6, 1, 9)])
def test_grouped_heads_for_one_token(mask_shape):
    mg.manual_seed(0)
    leaves = [mg.randn(2, *s, requires_grad=True) for s in [(6, 1, 16), (2, 9, 16), (2, 9, 5)]]
    q, k, v = leaves
    mask = mask_shape and mg.randn(mask_shape)
    got = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    repeated = (x.repeat_interleave(3, 1) for x in (k, v))
    expected = F.scaled_dot_product_attention(q, *repeated, mask)
    assert_close(*([y, *mg.autograd.grad(y.sin().sum(), leaves)] for y in (got, expected)))


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 288, 999), (8, 65, 7), (3, 5001, 70)])
@pytest.mark.parametrize("offset", [0, 1])
def test_few_rows_of_16_bits(dtype, rows, depth, columns, offset):
    x, bias = mg.randint(-2, 3, (rows, depth)), mg.randint(9, (columns,))
    weight = mg.randint(-2, 3, (columns, depth + offset))
    got = F.linear(x.to(dtype), weight.to(dtype)[:, offset:], bias.to(dtype))
    assert mg.equal(got, F.linear(x.float(), weight[:, offset:].float(), bias.float()).to(dtype))
