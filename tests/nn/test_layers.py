"""Layers do the same in every mode, and refuse what they cannot do."""

import copy
import pickle

import numpy as np
import pytest
from nn.layer_cases import DROPOUTS, LOSSES, MODULES
from nn.modes import assert_modes_agree, assert_test_program_evaluates
from static.agreement import assert_same, in_mode

import minigrad as m
from minigrad import nn, static
from minigrad.nn import functional as F

LAYERS = MODULES | DROPOUTS
TRACKING = [code for code in MODULES if getattr(eval(code, vars(nn)), "track_running_stats", False)]


def after_a_weight(code):
    """So that even a layer without parameters has to pass a gradient on."""
    width = LAYERS[code][-1]
    return nn.Sequential(nn.Linear(width, width), eval(code, vars(nn)))


def test_every_layer_has_a_case():
    covered = {code.partition("(")[0] for code in (*LAYERS, *LOSSES)}
    assert set(nn._layers.__all__) - covered == {"Embedding"}


@pytest.mark.parametrize("code", LAYERS)
def test_modes_agree(code):
    assert_modes_agree(after_a_weight(code), lambda model, x: model(x), LAYERS[code])


@pytest.mark.parametrize("code", LOSSES)
def test_modes_agree_on_losses(code):
    def loss(model, x, y):
        return model[1](*arguments(model[0](x), y))

    arguments = eval(f"lambda x, y: ({LOSSES[code]})")
    criterion = eval(code, vars(nn) | {"w": m.tensor([1.0, 2, 3, 4])})
    assert_modes_agree(nn.Sequential(nn.Linear(4, 4), criterion), loss, (4,), (4,))


@pytest.mark.parametrize("code", [*DROPOUTS, *TRACKING])
def test_a_test_program_evaluates(code):
    assert_test_program_evaluates(after_a_weight(code), lambda model, x: model(x), LAYERS[code])


@pytest.mark.parametrize("code", [c for c in LAYERS if c.startswith(("Conv2", "Av", "Up", "Gr"))])
def test_spatial_sizes_may_be_free(code):
    layer, main = eval(code.replace("1.5", "3"), vars(nn)).double(), static.Program()
    channels, *sides = LAYERS[code]
    with static.program_guard(main):
        y = layer(static.data("x", [None, channels, *[None] * len(sides)], "float64"))
    for extra in 0, 3:
        x = m.randn(2, channels, *(side + extra for side in sides), dtype=m.float64)
        assert_same(static.Executor().run(main, {"x": x}, [y])[0], layer(x))


def test_a_layer_uses_its_settings_as_they_are_now():
    layer, x = nn.LeakyReLU(0.5), m.tensor([-4.0])
    compiled = m.compile(layer)
    assert compiled(x) == -2
    layer.negative_slope = 0.25
    for twin in compiled, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert twin(x) == -1


def test_the_padding_row_starts_at_zero_and_does_not_learn():
    with static.program_guard(static.Program()):
        table = nn.Embedding(3, 2, padding_idx=-2)
    assert table.padding_idx == 1
    assert (table.weight == 0).all(1).tolist() == [False, True, False]
    table(m.tensor([[1, 2], [2, 1]])).sum().backward()
    assert table.weight.grad.tolist() == [[0, 0], [0, 0], [2, 2]]
    assert_modes_agree(table, lambda model, x: model(x.argmax(1)), (3,))


def test_a_pretrained_table_keeps_its_values_and_is_frozen():
    vectors = m.tensor([[1.0, 2], [3, 4]])
    table = nn.Embedding.from_pretrained(vectors, padding_idx=0)
    assert table(m.tensor([0, 1])).equal(vectors)
    assert not table.weight.requires_grad
    assert nn.Embedding.from_pretrained(vectors, freeze=False).weight.requires_grad


def test_output_size_undoes_a_strided_convolution():
    down, up = nn.Conv2d(1, 1, 3, 2, 1), nn.ConvTranspose2d(1, 1, 3, 2, 1)
    x = m.ones(2, 1, 7, 8)
    assert up(down(x), output_size=x.shape).shape == x.shape
    assert up(down(x[0]), [8, 7]).shape == (1, 8, 7)


def test_layer_norm_is_accurate_far_from_zero():
    assert not F.layer_norm(m.full((2, 77), 1234.567), (77,)).any()
    x = m.arange(100.0)
    np.testing.assert_allclose(F.layer_norm(x + 1e6, (100,)), F.layer_norm(x, (100,)), atol=1e-6)


def test_a_confident_logit_keeps_its_small_gradient():
    x = m.tensor([-30.0, 30], requires_grad=True)
    F.binary_cross_entropy_with_logits(x, m.tensor([0.0, 1]), reduction="sum").backward()
    np.testing.assert_allclose(x.grad, [np.exp(-30), -np.exp(-30)], rtol=1e-5)


@pytest.mark.parametrize("code", [code for code in MODULES if "Norm" in code])
def test_float32_normalization_of_16_bit_inputs(code):
    layer, x = eval(code, vars(nn)), m.randn(3, *MODULES[code]).half()
    y = layer(x)
    assert y.dtype is m.float16
    np.testing.assert_allclose(y.detach().float(), layer(x.float()).detach(), atol=4e-3)


def test_resetting_forgets_the_batches():
    layer = nn.BatchNorm1d(2)
    fresh = copy.deepcopy(layer.state_dict())
    layer(m.randn(5, 2))
    nn.init.normal_(layer.weight)
    layer.reset_parameters()
    assert_same(dict(layer.state_dict()), dict(fresh))


@pytest.mark.parametrize(("rank", "dim"), [(1, 0), (2, 1), (3, 0), (4, 1)])
def test_softmax_without_a_dimension(rank, dim):
    x = m.randn([2] * rank)
    with pytest.warns(UserWarning, match="no dim"):
        assert nn.Softmax()(x).equal(x.softmax(dim))


def test_the_outdated_reduction_arguments():
    x, y = m.tensor([1.0, 3]), m.zeros(2)
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert nn.MSELoss(size_average=False)(x, y) == 10
    with pytest.warns(UserWarning, match="reduction='none'"):
        assert F.l1_loss(x, y, reduce=False).equal(x)


@pytest.mark.parametrize("mode", ["eager", "compile", "executor"])
def test_values_are_checked_in_every_mode(mode):
    loss, encode = in_mode(mode, F.binary_cross_entropy), in_mode(mode, lambda i: F.one_hot(i, 2))
    good, bad = m.tensor([0.5]), m.tensor([1.5])
    assert loss(good, good).item() == pytest.approx(np.log(2))
    for arguments in (bad, good), (good, bad):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            loss(*arguments)
    with pytest.raises(RuntimeError, match="out of range"):
        encode(m.tensor([2]))


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("nn.Conv1d(2, 2, 1, padding_mode='mirror')", ValueError, "padding_mode"),
        ("nn.ConvTranspose2d(2, 2, 1, padding_mode='reflect')", ValueError, "padding_mode"),
        ("nn.ConvTranspose2d(3, 2, 1)(x)", RuntimeError, "expected a weight of shape"),
        ("nn.ConvTranspose2d(2, 2, 1, 2, 0, 2)(x)", RuntimeError, "output_padding"),
        ("nn.ConvTranspose2d(2, 2, 1, 1, 5)(x)", RuntimeError, "does not fit"),
        ("nn.ConvTranspose2d(2, 2, 1, 2)(x, [9, 9])", ValueError, "output_size"),
        ("nn.Embedding(2, 2, 2)", AssertionError, "padding_idx"),
        ("nn.Embedding(2, 2, max_norm=0.0)", NotImplementedError, "max_norm"),
        ("nn.LayerNorm(3)(x)", RuntimeError, "normalized_shape"),
        ("nn.LayerNorm(4)(x.double())", RuntimeError, "float64"),
        ("nn.GroupNorm(2, 3)", ValueError, "do not divide"),
        ("nn.GroupNorm(1, 1)(x)", RuntimeError, "per channel"),
        ("nn.InstanceNorm2d(2)(x[:, :, :1, :1])", ValueError, "more than 1 value"),
        ("nn.Dropout2d(2)", ValueError, "between 0 and 1"),
        ("nn.ReflectionPad2d(3)(x)", RuntimeError, "cannot reflect-pad"),
        ("nn.AvgPool2d(5)(x)", RuntimeError, "does not fit"),
        ("F.interpolate(x, 2, 2)", ValueError, "either a size"),
        ("F.interpolate(x, 2, mode='linear')", NotImplementedError, "'linear'"),
        ("F.interpolate(x, 2, antialias=True)", ValueError, "antialias"),
        ("F.binary_cross_entropy_with_logits(x, x[0])", ValueError, "target of shape"),
        ("F.cross_entropy(x, x, ignore_index=0)", RuntimeError, "ignore_index"),
        ("F.layer_norm([1.0], (1,))", TypeError, "expected a tensor"),
        ("m.compile(fullgraph=True)(F.one_hot)(x.long())", m.TraceError, ""),
    ],
)
def test_bad_arguments(code, error, words):
    with pytest.raises(error) as caught:
        eval(code, {"m": m, "nn": nn, "F": F, "x": m.ones(1, 2, 3, 4)})
    assert words in str(caught.value)


@pytest.mark.parametrize("code", [*MODULES, "Embedding(2,2)", "LSTM(2,2)", "GRUCell(2,2)"])
def test_a_subclass_chooses_its_initial_values(code):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.constant_(parameter, 7)

    name = code.partition("(")[0]
    layer = eval(code, {name: type(name, (getattr(nn, name),), locals())})
    assert all((parameter == 7).all() for parameter in layer.parameters())


def test_a_subclass_changes_the_weight_of_a_convolution():
    class Doubled(nn.Conv1d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight * 2, bias)

    layer = Doubled(1, 1, 1, bias=False)
    assert layer(m.ones(1, 1)).item() == 2 * layer.weight.item()


def test_custom_layers_find_the_base_classes_and_their_tools():
    class BatchNorm3d(nn.modules.batchnorm._BatchNorm):
        def _check_input_dim(self, input):
            assert input.ndim == 5

    x = m.randn(3, 2, 2, 2, 2)
    m.testing.assert_close(BatchNorm3d(2)(x).flatten(2), nn.BatchNorm1d(2)(x.flatten(2)))
    assert nn.modules.loss._Loss().reduction == "mean"
    assert nn.modules.module.Module is nn.modules.Module is nn.Module
    assert (nn.modules.utils._single(3), nn.modules.utils._pair([1, 2])) == ((3,), (1, 2))
    assert nn.init._calculate_correct_fan(m.empty(4, 3, 2), "fan_out") == 8


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("affine", [False, True])
def test_a_fused_batch_norm_gives_the_same_result(kind, affine):
    from minigrad.nn.utils.fusion import fuse_conv_bn_eval

    net = nn.Sequential(kind(2, 3, 2, bias=affine), nn.BatchNorm1d(3, affine=affine))
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    net(x := m.randn(4, 2, 5))
    with pytest.raises(AssertionError, match="evaluation mode"):
        fuse_conv_bn_eval(*net)
    m.testing.assert_close(fuse_conv_bn_eval(*net.eval(), net[0].transposed)(x), net(x))
