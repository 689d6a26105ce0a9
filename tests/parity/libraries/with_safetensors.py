import json
from pathlib import Path

import safetensors.torch as st
import torch
from safetensors import safe_open
from sides import fill, randn

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"


def tensors():
    found = {name: (randn(3, 5).abs() * 9).to(getattr(torch, name)) for name in DTYPES.split()}
    return found | {"scalar": randn(), "empty": torch.ones(0, 2), "part": randn(4, 2)[1:3]}


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return fill(model)


def case_files_and_bytes():
    st.save_file(given := tensors(), "file", {"note": "text"})
    got = [st.load_file("file"), st.load_file("file", backend="pread"), st.load(st.save(given))]
    return Path("file").read_bytes(), got


def case_safe_open():
    st.save_file(tensors(), "file", {"note": "text"})
    with safe_open("file", framework="pt", device="cpu") as file:
        parts = [file.get_slice(name)[1:, 2:4] for name in DTYPES.split()]
        whole = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        whole["float32"].add_(1)
        return parts, whole, file.metadata(), st.load_file("file")["float32"]


def case_a_header_without_padding():
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).ljust(81)
    Path("odd").write_bytes(
        (81).to_bytes(8, "little") + header.encode() + randn(2).numpy().tobytes()
    )
    return st.load_file("odd")["x"] * 2


def case_tied_models():
    st.save_model(tied(), "tied")
    keys = st.load_model(model := tied(), "tied")
    assert model[1].weight is model[0].weight
    return sorted(st.load_file("tied")), list(map(list, keys)), model.state_dict()


def case_shared_tensors_are_refused():
    x = randn(4, 2)
    st.save_file({"a": x[:2], "b": x[2:]}, "halves")
    try:
        st.save_file({"a": x, "b": x[1:]}, "shared")
    except RuntimeError as error:
        return "share memory" in str(error), st.load_file("halves")
