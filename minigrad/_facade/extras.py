"""All that the modules under `torch` have beyond minigrad's own names.

A name here is private or deprecated in PyTorch and real, or harmless by its meaning, or else
absent: a library can import it, annotate with it and derive from it, but any use raises. Whatever
else can be real belongs in minigrad itself.
"""

from __future__ import annotations

import enum
import re
import typing
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from minigrad import _C, amp, cuda, nn, profiler
from minigrad._system import lacking
from minigrad._tensor.overrides import DisableTorchFunctionSubclass
from minigrad.distributions.beta import _sample_dirichlet


class _Version(str):
    """Orders by its numbers against texts and tuples, as PyTorch's does: 2.13 comes after 2.9."""

    def _order(self, other: object) -> int:
        ours, theirs = (
            [*map(int, re.findall(r"\d+", re.split("[+a-z]", str(x))[0])), 0, 0][:3]
            for x in (self, other)
        )
        return (ours > theirs) - (ours < theirs)

    def __lt__(self, other: object) -> bool:
        return self._order(other) < 0

    def __le__(self, other: object) -> bool:
        return self._order(other) <= 0

    def __gt__(self, other: object) -> bool:
        return self._order(other) > 0

    def __ge__(self, other: object) -> bool:
        return self._order(other) >= 0


VERSION = _Version("2.13.0+minigrad")  # as in site/


def _no(*args: object) -> bool:
    return False


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _unchanged(target: Any = None, *args: Any, **options: Any) -> Any:
    """A decorator, with or without options, that only speaks to a compiler which is not there."""
    return _unchanged if target is None or isinstance(target, bool) else target


def _for_later(*args: Any, **options: Any) -> Callable[..., Any]:
    """The same, for one that always has options."""
    return _unchanged


def _refuse_library(path: str) -> NoReturn:
    raise OSError(f"{path} is built for PyTorch, and minigrad cannot load it")


class _Absent(type):
    """Calling it raises, and so does making an object of a class that derives from it."""

    reason: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(cls.reason)

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(cls.reason)

    def __getitem__(cls, key: object) -> _Absent:
        return cls

    def __repr__(cls) -> str:
        return f"<{cls.reason}>"


class _Meta(str):
    """No tensor is on this device, and any use but a comparison raises."""

    type, index = "meta", None  # type: ignore[assignment]

    def __enter__(self) -> NoReturn:
        raise NotImplementedError("minigrad lacks PyTorch's meta device")

    __exit__ = _nothing


class _Devices(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _C.device)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, _C.device)


class device(metaclass=_Devices):
    """minigrad's, but it also names "meta", with which libraries compare a tensor's device."""

    def __new__(cls, type: Any, index: int | None = None) -> Any:
        return _Meta(type) if type == "meta" else _C.device(type, index)


class GradScaler(amp.GradScaler):
    """As in PyTorch, one for a GPU is disabled where there is none. Scripts count on that."""

    def __init__(self, device: Any = "cuda", *args: Any, **options: Any) -> None:
        super().__init__(device, *args, **options)
        self._enabled &= _C.device(device).type != "cuda" or cuda.is_available()


class _CudaScaler(GradScaler):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("cuda", *args, **options)


def _profile(enabled: bool = True, **options: Any) -> AbstractContextManager[Any]:
    """The older way to ask for a profile."""
    return profiler.profile(**options) if enabled else nullcontext()


def _flags(*args: object, **flags: object) -> AbstractContextManager[None]:
    """They choose among kernels that are not there."""
    return nullcontext()


def _for_each(method: str) -> Callable[..., list[Any]]:
    """An argument is a list with an item for each tensor, or else serves them all."""

    def call(tensors: Sequence[_C.Tensor], *args: Any, **options: Any) -> list[Any]:
        lists = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in args]
        rows = list(zip(tensors, *lists, strict=True))
        return [getattr(x, method)(*rest, **options) for x, *rest in rows]

    return call


_FOR_EACH = "abs add div exp lerp mul neg pow sign sqrt sub"
_INITS = "constant dirac eye kaiming_normal kaiming_uniform normal orthogonal sparse uniform"

_HARMLESS: dict[str, dict[str, Any]] = {
    "torch": {
        "GradScaler": GradScaler,
        **{"device": device, "__version__": VERSION, "_sample_dirichlet": _sample_dirichlet},
        **{f"_foreach_{x}{y}": _for_each(x + y) for x in _FOR_EACH.split() for y in ("", "_")},
        **{f"_foreach_{x}": _for_each(x) for x in ("copy_", "norm", "zero_")},
    },
    **{f"torch.amp{file}": {"GradScaler": GradScaler} for file in ("", ".grad_scaler")},
    **{f"torch.cuda.amp{file}": {"GradScaler": _CudaScaler} for file in ("", ".grad_scaler")},
    "torch.nn.functional": {"upsample": nn.functional.interpolate},
    "torch.nn.init": {
        name: getattr(nn.init, f"{name}_")
        for name in f"{_INITS} xavier_normal xavier_uniform".split()
    },
    "torch.nn.utils": {"clip_grad_norm": nn.utils.clip_grad_norm_},
    "torch.version": {"__version__": VERSION},
    "torch._C": {
        "_log_api_usage_once": _nothing,
        "_get_tracing_state": _nothing,
        "DisableTorchFunctionSubclass": DisableTorchFunctionSubclass,
        # Mere names, while nothing takes them.
        "DispatchKey": enum.Flag("DispatchKey", "AutocastCPU AutocastCUDA AutocastXPU"),
        "DispatchKeySet": _unchanged,
    },
    "torch._custom_ops": {},
    "torch._dynamo": {"allow_in_graph": _unchanged, "disable": _unchanged, "is_compiling": _no},
    "torch._dynamo.config": {},  # whose flags a script may set
    "torch._dynamo.utils": {"is_compile_supported": _no},
    "torch.autograd.profiler": {"profile": _profile, "record_function": profiler.record_function},
    "torch.backends.cudnn": {"flags": _flags},
    "torch.backends.mkl": {"is_available": _no},
    "torch.backends.mkldnn": {"enabled": True, "flags": _flags, "is_available": _no},
    "torch.backends.cuda": {
        **{f"enable_{x}_sdp": _nothing for x in ("cudnn", "flash", "math", "mem_efficient")},
        "sdp_kernel": _flags,
    },
    # Code uses these to avoid what PyTorch's compiler gets wrong. Ours gives eager's result.
    "torch.compiler": {
        **dict.fromkeys(["allow_in_graph", "assume_constant_result", "disable"], _unchanged),
        **dict.fromkeys(["is_compiling", "is_dynamo_compiling", "is_exporting"], _no),
    },
    "torch.fx": {"wrap": _unchanged},
    "torch.jit": {
        **dict.fromkeys(
            ["_overload_method", "_script_if_tracing", "export", "ignore", "interface"], _unchanged
        ),
        **dict.fromkeys(["script", "script_if_tracing", "unused"], _unchanged),
        **dict.fromkeys(["is_scripting", "is_tracing"], _no),
        "annotate": lambda kind, value: value,
        "Final": typing.Final,
    },
    "torch.jit.annotations": {
        name: getattr(typing, name) for name in ("Dict", "List", "Optional", "Tuple")
    },
    # Rules for operators that no library can load.
    "torch.library": {"register_fake": _for_later},
    "torch.onnx": {"register_custom_op_symbolic": _nothing},
    "torch.onnx.symbolic_helper": {"parse_args": _for_later},
    "torch.onnx.symbolic_opset11": {},
    "torch.ops": {"load_library": _refuse_library},
    "torch.optim.optimizer": {"ParamsT": Iterable[Any]},
    "torch.types": {
        "_device": _C.device,
        "_dtype": _C.dtype,
        "_size": tuple[int, ...],
        "Number": int | float,
    },
}

_ABSENT = {
    "torch": "complex64 complex128 uint16 uint32 uint64",
    "torch._dynamo.eval_frame": "OptimizedModule",
    "torch.distributed.algorithms.join": "Join",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
    "torch.distributed.tensor": "DTensor",
    "torch.ao.quantization": "DeQuantStub QuantStub",
    "torch.fx": "Graph GraphModule Node Proxy Tracer",
    "torch.fx.graph_module": "_CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY _copy_attr",
    "torch.fx.node": "Node Target",
    "torch.fx.proxy": "Proxy",
    "torch.jit": "ScriptModule load save trace",
    "torch.jit.annotations": "BroadcastingList2",
    "torch.library": "Library",
    "torch.nn": "BatchNorm3d Bilinear Conv3d ConvTranspose3d SyncBatchNorm",
    "torch.nn.modules.batchnorm": "SyncBatchNorm",
    "torch.optim": "NAdam RAdam",
}

# By package, the files in which PyTorch defines its names. Each shows the whole package here.
FILES = {
    "torch": "functional storage",
    "torch.amp": "autocast_mode grad_scaler",
    "torch.autograd": "anomaly_mode gradcheck variable",
    "torch.cuda": "memory random",
    "torch.cuda.amp": "autocast_mode grad_scaler",
    "torch.distributed": "distributed_c10d",
    "torch.multiprocessing": "spawn",
    "torch.nn.utils": "clip_grad convert_parameters spectral_norm weight_norm",
    "torch.optim": "adadelta adagrad adam adamax adamw lbfgs rmsprop sgd",
    "torch.profiler": "profiler",
}

MODULES = {
    name.rsplit(".", up)[0] for name in {*_HARMLESS, *_ABSENT} for up in range(name.count("."))
}


def members(module: str, known: Iterable[str]) -> dict[str, Any]:
    absent = {
        name: _Absent(
            name, (), {"reason": lacking.message(module, name, known), "__module__": module}
        )
        for name in _ABSENT.get(module, "").split()
    }
    return absent | _HARMLESS.get(module, {})
