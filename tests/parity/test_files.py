"""`load` gives what `torch.load` gives. As a script, this writes tests/fixtures/torch-*.pt."""

import copy
import inspect
import io
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from optim.runs import SCHEDULERS, Problem, Schedulers, assert_close, each_optimizer, run, stepper
from test_serialization import DTYPES, described, everything, loaded
from test_torch_files import STREAM, ZIP, records_of, training, values, zipped

import minigrad

each_format = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "stream"])


def saved(value, is_zip=True, **options):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def in_pytorch(value, **options):
    minigrad.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def assert_same(ours, theirs):
    assert str(ours.dtype).replace("minigrad", "torch") == str(theirs.dtype)
    assert (type(ours).__name__, ours.requires_grad) == (
        type(theirs).__name__,
        theirs.requires_grad,
    )
    assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
    assert ours.tolist() == theirs.tolist()


@each_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_values(is_zip, protocol):
    got = loaded(saved(values(torch), is_zip, pickle_protocol=protocol))
    assert described(got) == described(values(minigrad))


@each_format
@pytest.mark.parametrize("name", DTYPES)
def test_layouts(is_zip, name):
    x = (torch.arange(120) % 7).view(2, 3, 4, 5).to(getattr(torch, name))
    views = [x, x[1:, ::2, 1], x.mT, x[:, :0], x.flatten().unfold(0, 4, 3), x[0, 0].diagonal(1)]
    views += [
        x.contiguous(memory_format=torch.channels_last),
        x[1, 2, 3, 4],
        x[:1].expand(2, -1, -1, -1),
    ]
    got = loaded(saved(views, is_zip))
    for ours, theirs, back in zip(got, views, in_pytorch(got), strict=True):
        assert_same(ours, theirs), assert_same(ours, back)
        assert ours.clone().tolist() == theirs.tolist()


@each_format
def test_tensors_with_attributes_and_empty_storages(is_zip):
    parameter, empty = torch.nn.Parameter(torch.ones(2), False), torch.empty(0)
    parameter.note = "dropped"
    tensors = [parameter, torch.nn.Buffer(torch.ones(3)), empty, empty.view(torch.int32)]
    for ours, theirs in zip(loaded(saved(tensors, is_zip)), tensors, strict=True):
        assert_same(ours, theirs)
    assert loaded(saved(torch.__version__, is_zip)) == str(torch.__version__)


@each_format
def test_a_model_computes_the_same(is_zip):
    theirs, ours = (f.nn.Transformer(8, 2, 1, 1, 16, batch_first=True) for f in (torch, minigrad))
    ours.load_state_dict(loaded(saved(theirs.state_dict(), is_zip)))
    x = torch.randn(2, 3, 8)
    y = ours.double().eval()(*[minigrad.tensor(x.numpy()).double()] * 2)
    assert_close(
        y.detach().numpy(), theirs.double().eval()(x.double(), x.double()).detach().numpy()
    )


def test_pytorch_reads_all_that_we_write():
    back = loaded(saved(in_pytorch(everything(), weights_only=False)))
    assert described(back) == described(everything())


@pytest.mark.parametrize("mmap", [False, True])
def test_its_safe_loader_reads_tensors_and_plain_values(mmap, tmp_path):
    value = {k: v for k, v in everything().items() if k not in ("numpy", "paths", "arguments")}
    value["more"] = [b"", bytes(range(256)) * 20_000, bytearray(b"a"), 1j, (), set(), {}]
    minigrad.save(value, tmp_path / "file.pt")
    got = torch.load(tmp_path / "file.pt", mmap=mmap)
    assert described(loaded(saved(got))) == described(value)
    a, b, c = got["tied"].values()
    assert a is b and a.data_ptr() == c.data_ptr() and a.data_ptr() % 64 == 0


def test_it_reads_arrays_once_they_are_allowed():
    kinds = [np.ndarray, np.dtype, np.dtypes.Float64DType]
    with torch.serialization.safe_globals(
        [*kinds, *(x.__reduce__()[0] for x in (np.ones(1), np.float64(1)))]
    ):
        assert described(in_pytorch(value := [np.ones(2), np.float64(2)])) == described(value)


SIZES = "in_features out_features in_channels out_channels num_features num_embeddings"
SIZES += " embedding_dim input_size hidden_size embed_dim d_model normalized_shape num_channels"
ARGUMENTS = dict.fromkeys([*SIZES.split(), "in1_features", "in2_features"], 4)
ARGUMENTS |= dict.fromkeys(["num_heads", "nhead", "num_groups", "output_size", "size"], 2)
ARGUMENTS |= dict(upscale_factor=2, downscale_factor=2, kernel_size=3, padding=1, dim=1, value=1.0)
ARGUMENTS |= dict(unflattened_size=(2, 2), num_layers=2, dim_feedforward=8, threshold=1.0)
LAYERS = [
    name
    for name, kind in vars(minigrad.nn).items()
    if inspect.isclass(kind)
    and issubclass(kind, minigrad.nn.Module)
    and name in torch.nn.modules.__all__
]


def layer(nn, name):
    given = ARGUMENTS | {
        f"{x}coder_layer": getattr(nn, f"Transformer{x.title()}coderLayer")(4, 2, 8)
        for x in ("en", "de")
    }
    kind = nn.RNNBase if name in ("RNN", "GRU", "LSTM") else getattr(nn, name)
    options = {k: given[k] for k in inspect.signature(kind).parameters if k in given}
    return getattr(nn, name)(**options | ({"mode": "GRU"} if name == "RNNBase" else {}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_arrives_with_the_attributes_of_the_other_side(name):
    ours, theirs = layer(minigrad.nn, name), layer(torch.nn, name)
    got = loaded(saved(theirs))
    if "_apply_to" in ours.forward.__code__.co_names or getattr(ours, "_settings", ()):
        assert set(got._settings) == set(ours._settings)
    assert list(got.state_dict()) == list(ours.state_dict()) and repr(got) == repr(ours)
    for key, value in vars(ours).items():
        if key[0] != "_" and not isinstance(value, minigrad.Tensor | minigrad.nn.Module):
            assert getattr(got, key) == value, key
    unused = {"name", "enable_nested_tensor", "use_nested_tensor", "mask_check"}
    with torch.serialization.safe_globals(
        [torch.nn.functional.relu, torch.nn.Linear, *map(type, theirs.modules())]
    ):
        back = in_pytorch(ours)
    assert {key for key in vars(theirs) if not hasattr(back, key)} <= unused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "source",
    [
        "Sequential(Conv1d(3, 2, 4, padding='same', padding_mode='reflect'), BatchNorm1d(2))",
        "Sequential(Conv2d(2, 2, 3, padding=(1, 2), padding_mode='circular'), MaxPool2d(2, 1))",
        "Sequential(Upsample(scale_factor=2, mode='linear'), Softplus(3), ELU(2), Dropout())",
        "Sequential(Flatten(0, 1), RNNCell(4, 3, nonlinearity='relu'), GRUCell(3, 2))",
        "LSTM(4, 3, 2, bidirectional=True, proj_size=2)",
        "GRU(4, 3, bias=False, batch_first=True)",
        "Sequential(utils.weight_norm(Conv1d(3, 2, 2)), utils.weight_norm(Linear(3, 2), dim=None))",
        "TransformerEncoder(TransformerEncoderLayer(4, 2, 8, activation='gelu'), 2)",
        "TransformerEncoderLayer(4, 2, 8, activation=tanh, norm_first=True, batch_first=True)",
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_whole_modules_compute_the_same_on_the_other_side(source):
    ours, theirs = (
        eval(source, vars(f.nn) | {"tanh": f.tanh}).double().eval() for f in (minigrad, torch)
    )
    x = np.random.RandomState(0).randn(2, 3, 4)
    pairs = [(loaded(saved(theirs, is_zip)), theirs) for is_zip in (True, False)]
    for ours, theirs in *pairs, (ours, in_pytorch(ours, weights_only=False)):  # noqa: B020
        a, b = ours(minigrad.tensor(x)), theirs(torch.tensor(x))
        a, b = (y[0] if isinstance(y, tuple) else y for y in (a, b))
        assert_close(a.detach().numpy(), b.detach().numpy())


def test_unknown_classes_can_be_skipped():
    model = torch.nn.Sequential(torch.nn.Bilinear(1, 1, 1), torch.nn.LocalResponseNorm(1))
    model.register_forward_hook(print)
    value = {"model": model, "complex": torch.ones(1, dtype=torch.cfloat), "epoch": 3}
    value |= {"sparse": torch.eye(2).to_sparse(), "optimizer": torch.optim.SGD(model.parameters())}
    got = loaded(saved(value), skip_unknown=True)
    assert got["epoch"] == 3 and isinstance(got["complex"], minigrad.serialization.Unknown)
    for name, theirs in model.state_dict().items():
        assert_same(got["model"].state_dict()[name], theirs)


def test_a_module_with_hooks_is_refused():
    (model := torch.nn.ReLU()).register_forward_hook(torch.nn.Identity())
    with pytest.raises(ValueError, match="ReLU has hooks"):
        loaded(saved(model))


def test_without_checksums_and_big_endian():
    torch.serialization.set_crc32_options(False)
    try:
        assert loaded(saved(torch.arange(3))).tolist() == [0, 1, 2]
    finally:
        torch.serialization.set_crc32_options(True)
    tensors = [torch.tensor([0, 1, 3]).to(getattr(torch, name)) for name in DTYPES]
    content = zipped(records_of(saved(tensors)) | {"byteorder": "big"})
    for ours, theirs in zip(loaded(content), torch.load(io.BytesIO(content)), strict=True):
        assert_same(ours, theirs)


def test_safetensors_of_every_dtype():
    tensors = {name: torch.tensor([[0, 1, 3]]).to(getattr(torch, name)) for name in DTYPES}
    tensors |= {"scalar": torch.tensor(0.1), "empty": torch.ones(0, 2)}
    got = loaded(safetensors.torch.save(tensors))
    for name, theirs in tensors.items():
        assert_same(got[name], theirs)


def assert_pytorch_resumes(start):
    (theirs, their_parts, their_step), (ours, parts, step) = start(torch), start(minigrad)
    run(step, 7)
    for own, given in zip(theirs.params, ours.params, strict=True):
        own.data.copy_(torch.tensor(given.detach().numpy()))
    states = in_pytorch([part.state_dict() for part in parts])
    assert described(loaded(saved(states))) == described([part.state_dict() for part in parts])
    for part, state in zip(their_parts, states, strict=True):
        part.load_state_dict(state)
    run(their_step, 20), run(step, 20)
    assert_close(ours.values(), theirs.values())


def assert_resumes(start):
    assert_pytorch_resumes(start)
    (theirs, their_parts, their_step), (ours, parts, step) = start(torch), start(minigrad)
    run(their_step, 7)
    ours.take_weights(theirs)
    states = loaded(saved([part.state_dict() for part in their_parts]))
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    run(their_step, 20), run(step, 20)
    assert_close(ours.values(), theirs.values())


@each_optimizer
def test_optimizers_resume(name, settings):
    def start(framework):
        problem = Problem(framework)
        optimizer = getattr(framework.optim, name)(problem.groups(lr=0.003), **settings)
        return problem, [optimizer], stepper("eager", optimizer, problem.loss)

    assert_resumes(start)


@pytest.mark.parametrize("line", SCHEDULERS)
def test_schedulers_resume(line):
    def start(framework):
        problem = Problem(framework)
        optimizer = framework.optim.SGD(problem.groups(lr=0.02), lr=0.05, momentum=0.5)
        schedulers = Schedulers(line, optimizer, framework.optim.lr_scheduler)
        step = stepper("eager", optimizer, problem.loss, after=schedulers.step)
        return problem, [optimizer, *schedulers.all], step

    assert_resumes(start)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("OneCycleLR(o, 0.1, 40, None, None, 0.35, 'linear', three_phase=True)", "(o, 0.5, 99)"),
        ("OneCycleLR(o, 0.1, 40, cycle_momentum=False)", "(o, 0.5, 99, three_phase=True)"),
        ("CyclicLR(o, 0.01, 0.1, 3, 7, 'triangular2', max_momentum=0.85)", "(o, 0.2, 0.3)"),
    ],
)
def test_the_saved_shape_of_a_cycle_wins(theirs, ours):
    def start(framework):
        problem = Problem(framework)
        optimizer = framework.optim.Adam(problem.groups(lr=0.02))
        line = theirs if framework is torch else theirs.partition("(")[0] + ours
        schedulers = Schedulers(line, optimizer, framework.optim.lr_scheduler)
        step = stepper("eager", optimizer, problem.loss, after=schedulers.step)
        return problem, [optimizer, *schedulers.all], step

    assert_resumes(start)


@each_format
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nn.Sequential(nn.Softshrink(), nn.CTCLoss())", r"loss\.CTCLoss.*skip_unknown"),
        ("optim.SGD([ones(1)])", r"sgd\.SGD.*skip_unknown"),
        ("eye(2).to_sparse()", "Sparse"),
        ("eye(2).to_sparse_csr()", "Sparse"),
        ("quantize_per_tensor(ones(2), 0.1, 0, qint8)", "Quantized"),
        ("ones(1, dtype=complex64)", "Complex"),
        ("ones(1, dtype=uint16)", "torch.uint16.*lacks that dtype"),
        ("ones(1, device='meta')", "_rebuild_meta_tensor"),
        ("ones(1)._neg_view()", "not supported"),
    ],
)
def test_refusals(source, message, is_zip):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = saved({"x": eval(source, dict(vars(torch)))}, is_zip)
    with pytest.raises(ValueError, match=message):
        loaded(content)


def test_torchscript_is_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), file := io.BytesIO())
    with pytest.raises(ValueError, match="TorchScript"):
        loaded(file.getvalue())


if __name__ == "__main__":  # PYTHONPATH=tests python tests/parity/test_files.py
    torch.manual_seed(0)
    parts, step = training(torch)
    run(step, 2)
    checkpoint = {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
    run(step, 3)
    checkpoint |= {"later": parts["model"].state_dict(), "values": values(torch)}
    ZIP.write_bytes(saved(checkpoint))
    STREAM.write_bytes(saved(checkpoint, is_zip=False))
