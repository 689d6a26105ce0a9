"""Attention and transformers in each mode. tests/parity compares them with PyTorch's."""

import itertools
import math
import pickle

import pytest
from nn.modes import assert_modes_agree, assert_test_program_evaluates
from static.agreement import in_mode

import minigrad as m
from minigrad import nn
from minigrad.nn import functional as F


@pytest.mark.parametrize("mode", ["eager", "compile", "executor"])
@pytest.mark.parametrize(
    "mask", [[[True, False], [False, False]], [[0, -math.inf], [-math.inf] * 2]]
)
def test_a_fully_masked_row_gives_zeros_and_no_gradient(mode, mask):
    q, k, v = (nn.Parameter(m.randn(2, 3)) for _ in range(3))

    def attend(mask):
        result = F.scaled_dot_product_attention(q, k, v, mask)
        differentiate = m.static.gradients if mode == "executor" else m.autograd.grad
        return [result, *differentiate(result.sum(), [q, k, v])]

    result, *grads = in_mode(mode, attend)(m.tensor(mask))
    assert result.tolist() == [v[0].tolist(), [0] * 3]
    assert [g.tolist() for g in grads] == [[[0] * 3] * 2, [[0] * 3] * 2, [[1] * 3, [0] * 3]]


def test_a_mask_and_causality_both_apply():
    x, mask = m.zeros(3, 1), m.tensor([False, True, True])
    mixed = F.scaled_dot_product_attention(x, x, m.tensor([[1.0], [2], [4]]), mask, is_causal=True)
    assert mixed.flatten().tolist() == [0, 2, 3]


def test_half_precision_scores_do_not_overflow():
    x = m.full((2, 4), 300.0, dtype=m.float16)
    assert F.scaled_dot_product_attention(x, x, x, m.zeros(2, 2)).equal(x)


def test_the_weights_of_a_sequence_that_is_all_padding_are_zeros():
    x = m.randn(2, 4)
    result, weights = nn.MultiheadAttention(4, 2)(x, x, x, m.tensor([True, True]))
    assert not result.any() and not weights.any()


def translate(model, source, target):
    causal = model.generate_square_subsequent_mask(target.shape[1])
    padding = source[..., 0] > 0
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    return model(source, target, tgt_mask=causal, **masks)


def test_modes_agree_on_a_transformer():
    model = nn.Transformer(4, 2, 1, 1, 5, dropout=0.2, batch_first=True)
    assert_modes_agree(model, translate, (3, 4), (2, 4))


def test_modes_agree_on_attention_with_all_options():
    def weights_and_result(layer, query, memory, mask):
        query, memory = query.transpose(0, 1), memory.transpose(0, 1)
        result, weights = layer(query, memory, memory, attn_mask=mask.flatten(0, 1))
        return m.cat([result.flatten(), weights.flatten()])

    layer = nn.MultiheadAttention(4, 2, 0.3, True, True, True, kdim=3, vdim=3)
    assert_modes_agree(layer, weights_and_result, (2, 4), (5, 3), (2, 2, 5))


def test_the_length_of_a_causal_sequence_may_be_free():
    def causal(layer, x):
        return layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[0]), is_causal=True)

    assert_modes_agree(nn.TransformerEncoderLayer(4, 2, 5, norm_first=True), causal, (2, 4))


def test_a_test_program_has_no_dropout():
    model = nn.Transformer(4, 2, 1, 1, 5, dropout=0.5, batch_first=True)
    assert_test_program_evaluates(model, lambda f, x: translate(f, x, x), (3, 4))


@pytest.mark.parametrize("activation", ["relu", "gelu", nn.Tanh()])
def test_a_layer_can_be_pickled(activation):
    layer, x = nn.TransformerEncoderLayer(4, 2, 5, 0.0, activation), m.randn(3, 4)
    assert pickle.loads(pickle.dumps(layer))(x).equal(layer(x))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_the_result_is_ordered_like_queries_with_dense_rows(order):
    shape = 2, 3, 5, 8
    plain = m.randn(shape, dtype=m.float64, requires_grad=True)
    x = plain.permute(order).contiguous().permute([order.index(d) for d in range(4)])
    result, expected = (F.scaled_dot_product_attention(t, t, t) for t in (x, plain))
    assert result.stride() == (x if order[3] == 3 else plain).stride()
    grads = [m.autograd.grad(y.square().sum(), plain)[0] for y in (result, expected)]
    m.testing.assert_close([result, grads[0]], [expected, grads[1]])


def test_attention_without_heads_is_contiguous_whatever_its_queries_are():
    x = m.randn(5, 2, 4).transpose(0, 1)
    assert nn.functional.scaled_dot_product_attention(x, x, x).is_contiguous()


def test_the_choice_of_a_kernel_changes_nothing():
    x, kinds = m.randn(1, 2, 3, 4), nn.attention.SDPBackend
    with nn.attention.sdpa_kernel([kinds.FLASH_ATTENTION, kinds.MATH]):
        chosen = nn.functional.scaled_dot_product_attention(x, x, x)
    assert chosen.equal(nn.functional.scaled_dot_product_attention(x, x, x))
    with pytest.raises(AssertionError, match="SDPBackend"), nn.attention.sdpa_kernel("flash"):
        pass
