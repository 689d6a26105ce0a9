"""Runs the `case_` functions of a file, under whatever `import torch` gives.

    python sides.py FILE RESULTS

A case returns tensors, arrays and plain values, in any containers. Random streams differ, so it
takes its data and weights from `randn` and `fill` here. A case may set `rtol` and `atol` on itself.
"""

import pickle
import runpy
import sys
import traceback

import numpy as np
import torch

IS_MINIGRAD = torch.__version__.endswith("+minigrad")
_random = np.random.RandomState()

if not IS_MINIGRAD:
    # The wheel of torchvision is built for CUDA, so beside a PyTorch without it, its import finds
    # no native operators to describe.
    _library = torch.library.Library("torchvision", "FRAGMENT")
    if torch.version.cuda is None and sys.platform == "linux":
        for _name in "nms", "qnms":
            _library.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def randn(*shape, dtype=torch.float32):
    return torch.from_numpy(np.asarray(_random.randn(*shape))).to(dtype)


def fill(module):
    """Give it the same weights on both sides, of a size that keeps activations near 1."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(randn(*weight.shape) * scale + is_gain)
    return module


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


def plain(value):
    if isinstance(value, torch.Tensor):
        wide = value.float() if value.dtype is torch.bfloat16 else value
        return {"dtype": str(value.dtype).rpartition(".")[2], "values": wide.detach().numpy()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def main(file, path):
    results = {}
    for name, case in runpy.run_path(file).items():
        if name.startswith("case_"):
            _random.seed(0)
            limits = {"rtol": getattr(case, "rtol", 1e-4), "atol": getattr(case, "atol", 1e-5)}
            try:
                results[name] = pickle.dumps(plain(case())), limits, None
            except Exception:
                results[name] = None, limits, traceback.format_exc()
    with open(path, "wb") as stream:
        pickle.dump((IS_MINIGRAD, results), stream)


if __name__ == "__main__":
    sys.modules["sides"] = sys.modules["__main__"]
    main(*sys.argv[1:])
