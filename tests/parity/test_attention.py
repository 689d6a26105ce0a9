"""Attention and transformers behave as PyTorch's do."""

import pytest
from parity.twins import assert_same_behaviour, assert_same_error, assert_same_start

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

CAUSAL = "nn.Transformer.generate_square_subsequent_mask(3, dtype=m.float64)"
PADDING = "m.arange(3) > m.tensor([[2], [0], [1]])"


@pytest.mark.parametrize(
    "options",
    [
        "",
        "batch_first=True, bias=False",
        "add_bias_kv=True, batch_first=True",
        "add_bias_kv=True, add_zero_attn=True",
        "dropout=1.0",
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        "f(*[x(4, 2, 6)] * 3)",
        "f(x(3, 3, 6), *[x(3, 3, 6)] * 2, x(3, 3), True, x(6, 3, 3), False)",
        f"f(*[x(3, 3, 6)] * 3, {PADDING}, False, {CAUSAL} < 0)",
        f"f(*[x(3, 3, 6)] * 3, attn_mask={CAUSAL}, is_causal=True)",
        "f(x(4, 6), x(5, 6), x(5, 6), x(5), attn_mask=x(2, 4, 5))",
        "f(x(4, 6), x(5, 6), x(5, 6), average_attn_weights=False)",
    ],
)
def test_multihead_attention(options, call):
    assert_same_behaviour(f"nn.MultiheadAttention(6, 2, {options})", call)


def test_keys_and_values_of_other_widths():
    code = "nn.MultiheadAttention(6, 3, kdim=4, vdim=5)"
    assert_same_behaviour(code, "f(x(3, 2, 6), x(7, 2, 4), x(7, 2, 5))")


def test_a_sequence_that_is_all_padding():
    call = "f(*[x(3, 2, 6)] * 3, m.arange(3) > m.tensor([[-1], [1]]), need_weights=False)"
    assert_same_behaviour("nn.MultiheadAttention(6, 2)", call)


@pytest.mark.parametrize(
    "options",
    [
        "0.0",
        "0.5, 'gelu', norm_first=True, batch_first=True",
        "0.0, m.tanh, layer_norm_eps=0.1, bias=False",
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        "f(x(5, 6), x(4, 6))",
        f"f(x(3, 3, 6), x(3, 3, 6), x(3, 3), {CAUSAL}, x(3, 3), tgt_is_causal=True)",
        "f(x(3, 3, 6), x(3, 3, 6), None, None, None, x(3, 3), x(3, 3), x(3, 3))",
        f"f.decoder.layers[0](f.encoder(x(3, 3, 6), {CAUSAL}), f.decoder(x(3, 3, 6), x(3, 3, 6)))",
    ],
)
def test_transformer(options, call):
    assert_same_behaviour(f"nn.Transformer(6, 2, 2, 2, 7, {options}).eval()", call)


def test_the_places_of_the_dropouts():
    code = "nn.TransformerDecoderLayer(6, 2, 7, 1.0, norm_first=True)"
    assert_same_behaviour(code, "f(x(3, 2, 6), x(4, 2, 6))")


@pytest.mark.parametrize(
    "code",
    [
        "nn.MultiheadAttention(300, 2, add_bias_kv=True)",
        "nn.MultiheadAttention(100, 2, kdim=30)",
        "nn.TransformerEncoderLayer(100, 2, 200)",
        "nn.Transformer(100, 2, 1, 1, 200)",
    ],
)
def test_initial_values(code):
    assert_same_start(code)


@pytest.mark.parametrize(
    "code",
    [
        "nn.MultiheadAttention(6, 4)",
        "nn.MultiheadAttention(6, 0)",
        *(
            f"nn.MultiheadAttention(6, 2)({arguments})"
            for arguments in [
                "x(6), x(6), x(6)",
                "x(3, 2, 6), x(3, 6), x(3, 6)",
                "x(3, 2, 5), x(3, 2, 6), x(3, 2, 6)",
                "x(3, 2, 6), x(3, 2, 6), x(4, 2, 6)",
                "x(3, 2, 6), x(3, 1, 6), x(3, 1, 6)",
                "*[x(3, 2, 6)] * 3, x(3, 2)",
                "*[x(3, 2, 6)] * 3, x(2, 3).long()",
                "*[x(3, 2, 6)] * 3, attn_mask=x(1, 3)",
                "*[x(3, 2, 6)] * 3, attn_mask=x(2, 3, 3)",
                "*[x(3, 2, 6)] * 3, is_causal=True",
            ]
        ),
        "nn.TransformerEncoderLayer(6, 2, activation='tanh')",
        "nn.Transformer(6, 2, 1, 1, 4)(x(3, 2, 5), x(3, 2, 6))",
        "nn.Transformer(6, 2, 1, 1, 4)(x(3, 2, 6), x(3, 1, 6))",
        "nn.functional.scaled_dot_product_attention(x(2), x(2, 2), x(2, 2))",
        "nn.functional.scaled_dot_product_attention(x(2, 2), x(2, 2), x(2, 2).double())",
        "nn.functional.scaled_dot_product_attention(*[x(2, 2)] * 3, x(2, 2).long())",
        "nn.functional.scaled_dot_product_attention(*[x(2, 2)] * 3, x(3, 2, 2))",
    ],
)
def test_errors(code):
    assert_same_error(code)
