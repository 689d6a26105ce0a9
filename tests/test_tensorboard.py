"""`utils.tensorboard`: what is read back from the event files."""

import io
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad
from minigrad.train import TensorBoardLogger

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "torch", None)  # which tensorboardX would take seconds to load
    proto = pytest.importorskip("tensorboardX").proto

from minigrad.utils.tensorboard import SummaryWriter


def read(folder):
    """Each value with its step, by tag."""
    found = {}
    for path in Path(folder).rglob("events.*"):
        data = path.read_bytes()
        while data:  # a length, a checksum, an event and a checksum
            (size,) = struct.unpack_from("<Q", data)
            event, data = proto.event_pb2.Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value))
    return found


def scalars(folder, tag):
    return sorted((step, value.simple_value) for step, value in read(folder)[tag])


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(log_dir=tmp_path) as writer:
        yield writer


@pytest.mark.parametrize("dtype", [minigrad.float32, minigrad.bfloat16, minigrad.float16])
def test_numbers_may_be_tensors_with_a_history(writer, tmp_path, dtype):
    x = minigrad.tensor([0.5, 1.5], dtype=dtype, requires_grad=True) * 1
    writer.add_scalar("train loss", x[:1], minigrad.tensor(3))
    writer.add_scalars("pair", {"a": x[0], "b": x[1]}, global_step=minigrad.tensor(4))
    writer.add_histogram("spread", values=x, global_step=5)
    writer.add_text("note", "hello", minigrad.tensor(6))
    writer.flush()
    assert scalars(tmp_path, "train loss") == [(3, 0.5)]
    assert scalars(tmp_path, "pair") == [(4, 0.5), (4, 1.5)]
    ((step, value),) = read(tmp_path)["spread"]
    assert (step, value.histo.num, value.histo.sum) == (5, 2, 2)
    with pytest.raises(ValueError, match="expected one number"):
        writer.add_scalar("loss", x)


def test_flush_leaves_no_event_behind_and_no_file_is_overwritten(writer, tmp_path):
    for step in range(60):
        writer.add_scalar("n", step, step)
        if step % 20 == 19:
            writer.flush()
            assert len(scalars(tmp_path, "n")) == step + 1
            writer.close()
    assert writer.log_dir == writer.get_logdir() == str(tmp_path)


def test_tensors_keep_all_their_bits(writer, tmp_path):
    writer.add_scalar("exact", 0.1, new_style=True, double_precision=True)
    writer.add_tensor("all", minigrad.arange(6).reshape(2, 3).t())
    writer.flush()
    exact, whole = (read(tmp_path)[tag][0][1].tensor for tag in ("exact", "all"))
    assert np.frombuffer(exact.tensor_content, "<f8").tolist() == [0.1]
    assert np.frombuffer(whole.tensor_content, "<i8").tolist() == [0, 3, 1, 4, 2, 5]
    assert [dim.size for dim in whole.tensor_shape.dim] == [3, 2]


def test_images_are_clipped(writer, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    image = minigrad.tensor([-0.5, 0.5, 1.5]).expand(3, 1, 3)
    writer.add_image("one", image)
    writer.add_images("batch", image[None])
    writer.add_images("list", [image], dataformats="CHW")
    writer.add_image_with_boxes("boxes", image, minigrad.zeros(0, 4), 0, None, 1, "CHW")
    writer.flush()
    for tag in "one", "batch", "list", "boxes":
        encoded = read(tmp_path)[tag][0][1].image.encoded_image_string
        assert np.array(pillow.open(io.BytesIO(encoded)))[0, :3, 0].tolist() == [0, 127, 255]


def test_the_other_dashboards_take_tensors(writer, tmp_path):
    points = minigrad.tensor([[0.0, 0.5, 1], [1, 0.25, 0]])
    writer.add_embedding(points, metadata=minigrad.tensor([7, 8]))
    writer.add_pr_curve("curve", points[0] > 0, points[1])
    writer.add_mesh("mesh", points[None])
    writer.flush()
    assert (tmp_path / "00000/default/metadata.tsv").read_text() == "7\n8\n"
    assert (tmp_path / "00000/default/tensors.tsv").read_text().split()[4] == "0.25"
    assert read(tmp_path).keys() == {"curve", "mesh_1"}
    with pytest.raises(NotImplementedError, match="add_onnx_graph"):
        writer.add_graph(minigrad.nn.ReLU(), points)


def test_settings_become_a_run_of_their_own(writer, tmp_path):
    settings = {"lr": minigrad.tensor(0.5), "kind": "a"}
    writer.add_hparams(settings, {"score": minigrad.tensor(2)}, {"kind": ["a", "b"]}, "run")
    assert scalars(tmp_path / "run", "score") == [(0, 2)]
    experiment, start = (
        proto.plugin_hparams_pb2.HParamsPluginData.FromString(
            read(tmp_path)[f"_hparams_/{tag}"][0][1].metadata.plugin_data.content
        )
        for tag in ("experiment", "session_start_info")
    )
    assert start.session_start_info.hparams["lr"].number_value == 0.5
    assert list(experiment.experiment.hparam_infos[1].domain_discrete) == ["a", "b"]
    with pytest.raises(ValueError, match="'sizes' must be a number"):
        writer.add_hparams({"sizes": [1, 2]}, {})


def test_a_compiled_function_that_writes_runs_eagerly(writer, tmp_path):
    @minigrad.compile
    def step(x):
        writer.add_scalar("constant", 1, 0)
        return x + 1

    with pytest.warns(minigrad.EagerFallbackWarning):
        assert [step(minigrad.ones(())).item() for _ in range(3)] == [2] * 3
    writer.flush()
    assert scalars(tmp_path, "constant") == [(0, 1)] * 3


def test_it_is_the_experiment_of_the_trainers_logger(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    assert isinstance(logger.experiment, SummaryWriter)
    logger.finalize("success")


def test_the_import_names_the_extra():
    code = "import sys; sys.modules['tensorboardX'] = None; import minigrad.utils.tensorboard"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "minigrad[tensorboard]" in run.stderr.splitlines()[-1]
