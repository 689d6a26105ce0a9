"""Memory passes to and from PyTorch, and the objects around tensors behave as its do."""

import copy
import pickle

import numpy as np
import pytest
import torch
from test_testing import CASES

import minigrad

DTYPES = [name for name, value in vars(minigrad._C).items() if isinstance(value, minigrad.dtype)]
LAYOUTS = ["x", "x.t()", "x[1:, ::2]", "x[1, 2]", "x[:0]", "x[:1].expand(2, 4)"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(("source", "target"), [(minigrad, torch), (torch, minigrad)])
def test_dlpack_shares_memory(source, target, legacy, dtype):
    for layout in LAYOUTS:
        x = eval(layout, {"x": source.arange(12).view(3, 4).to(getattr(source, dtype))})
        y = target.from_dlpack(source.utils.dlpack.to_dlpack(x) if legacy else x)
        assert y.dtype is getattr(target, dtype) and y.shape == x.shape
        assert not x.numel() or (y.data_ptr(), y.stride()) == (x.data_ptr(), x.stride())
        values = x.tolist()
        del x
        assert y.tolist() == values


@pytest.mark.parametrize("name", DTYPES[1:])
def test_limits(name):
    info = "finfo" if "float" in name else "iinfo"
    ours, theirs = (getattr(m, info)(getattr(m, name)) for m in (minigrad, torch))
    assert vars(ours) == {field: getattr(theirs, field) for field in vars(ours)}


@pytest.mark.parametrize(("arguments", "error", "words"), CASES, ids=[case[0] for case in CASES])
def test_assert_close_has_the_verdicts_of_pytorch(arguments, error, words):
    x, special = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([np.inf, -np.inf, np.nan])
    names = {"m": torch, "np": np, "x": x, "special": special}
    try:
        eval(f"m.testing.assert_close({arguments})", names)
    except Exception as raised:
        assert type(raised) is error
    else:
        assert error is None


@pytest.mark.filterwarnings("ignore:__array_wrap__ must accept")  # PyTorch's does not
@pytest.mark.parametrize(
    "code",
    [
        "m.FloatTensor(), m.LongTensor([1.5]), m.ByteTensor(np.ones(2)), m.BoolTensor([0, 2])",
        "m.HalfTensor(2, 3).zero_(), m.IntTensor(x.shape[1:]).zero_(), m.Tensor(x.long())",
        "m.FloatTensor(x).data_ptr() == m.FloatTensor(x.numpy()).data_ptr() == x.data_ptr()",
        "[isinstance(y, m.FloatTensor) for y in (x, x.long(), m.nn.Parameter(x), 1.0)]",
        "x.type(m.LongTensor), x.type('torch.DoubleTensor'), x.type(x.char().type())",
        "x.long().type(m.Tensor), x.type(m.bfloat16), x.new([1]), x.long().new(2).zero_()",
        "x.to(int), x.to(float), m.tensor([2], dtype=bool), m.as_tensor(x, dtype=int)",
        "m.tensor([2.0, x[0, 1].half()]), m.tensor([[1, 2], [3, x[0, 1].long()]])",
        "m.tensor([np.float16(1)]), m.tensor([0.1, 1e39], dtype=m.bfloat16)",
        "x[1].storage_offset(), x[1].data_ptr() - x.data_ptr(), x.nbytes, x.half().element_size()",
        "x.nelement(), x.ndimension(), x.is_cuda, x.layout is m.strided, x.get_device()",
        "m.is_tensor(x), m.is_tensor(1), m.is_floating_point(x), m.is_complex(x)",
        "m.result_type(x.byte(), 1), m.result_type(x, x[0, 0].double()), m.result_type(1, 2.0)",
        "reversed(x), reversed(x[0, 1])",
        "x.shape[1:], x.shape + (1,), (1,) + x.shape, x.shape * 2, m.Size([np.int8(2)])",
        "[y.stride() for y in copy.deepcopy([x.t(), x[:, ::2], x.expand(2, 2, 3)])]",
        "pickle.loads(pickle.dumps(x.view(1, 1, 2, 3).permute(0, 3, 1, 2).bfloat16()))",
        "np.sin(x), np.clip(x, 1, 2), np.argmax(x), np.array([x, x]).tolist()",
    ],
)
def test_objects(code):
    def plain(value):
        if type(value) is tuple:
            return [plain(item) for item in value]
        if hasattr(value, "tolist"):
            return plain(value.dtype), plain(value.shape), value.tolist()
        return repr(value).replace("torch", "minigrad")

    names = {"np": np, "copy": copy, "pickle": pickle}
    ours, theirs = (
        plain(eval(code, {**names, "m": m, "x": m.arange(6.0).view(2, 3)}))
        for m in (minigrad, torch)
    )
    assert ours == theirs
