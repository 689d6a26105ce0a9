"""A small, fast deep-learning framework, with eager autograd and static programs."""

import importlib.util as _util
import typing as _typing

from minigrad._version import __version__ as __version__

if _util.find_spec("minigrad._C") is None:
    raise ImportError(
        f"minigrad's native module has not been built for this Python in {__path__[0]}. In the "
        "checkout, run `make` and use .venv/bin/python; or run `pip install .` and then start "
        "Python in another folder, so that it finds the installed package and not the checkout."
    )

# The native module sizes its thread pool by a variable that this sets.
from minigrad._system import launch as _launch  # noqa: F401

# isort: split
# Each module lists its public names in its own __all__.
from minigrad import autograd as autograd
from minigrad._C import is_anomaly_enabled as is_anomaly_enabled
from minigrad._C import is_grad_enabled as is_grad_enabled
from minigrad._C import is_inference_mode_enabled as is_inference_mode_enabled
from minigrad._data import *
from minigrad._data.limits import *
from minigrad._data.types import *
from minigrad._formats import *
from minigrad._ops.arithmetic import *
from minigrad._ops.bits import *
from minigrad._ops.checks import *
from minigrad._ops.copies import *
from minigrad._ops.creation import *
from minigrad._ops.elementary import *
from minigrad._ops.indexing import *
from minigrad._ops.logic import *
from minigrad._ops.numerical import *
from minigrad._ops.ordering import *
from minigrad._ops.products import *
from minigrad._ops.random import *
from minigrad._ops.reductions import *
from minigrad._ops.shapes import *
from minigrad._system import libraries as _libraries  # noqa: F401
from minigrad._system.lazy import load_lazily as _load_lazily
from minigrad._system.settings import *
from minigrad._tensor import *
from minigrad._tensor.control_flow import cond as cond
from minigrad._tensor.control_flow import while_loop as while_loop
from minigrad._tensor.interop import *
from minigrad._tensor.lacking import explain as _explain_what_tensors_lack
from minigrad._tensor.memory import *
from minigrad._tensor.printing import *
from minigrad._tensor.typed import *
from minigrad.autograd import enable_grad as enable_grad
from minigrad.autograd import inference_mode as inference_mode
from minigrad.autograd import no_grad as no_grad
from minigrad.autograd import set_grad_enabled as set_grad_enabled

if _typing.TYPE_CHECKING:
    from minigrad import accelerator as accelerator
    from minigrad import amp as amp
    from minigrad import backends as backends
    from minigrad import cpu as cpu
    from minigrad import cuda as cuda
    from minigrad import datasets as datasets
    from minigrad import distributed as distributed
    from minigrad import distributions as distributions
    from minigrad import hub as hub
    from minigrad import linalg as linalg
    from minigrad import lr as lr
    from minigrad import mps as mps
    from minigrad import multiprocessing as multiprocessing
    from minigrad import nn as nn
    from minigrad import onnx as onnx
    from minigrad import optim as optim
    from minigrad import profiler as profiler
    from minigrad import random as random
    from minigrad import serialization as serialization
    from minigrad import static as static
    from minigrad import testing as testing
    from minigrad import train as train
    from minigrad import transforms as transforms
    from minigrad import utils as utils
    from minigrad import version as version
    from minigrad._compile.compiled import EagerFallbackWarning as EagerFallbackWarning
    from minigrad._compile.compiled import compile as compile
    from minigrad._facade import as_torch as as_torch
    from minigrad._serialization import load as load
    from minigrad._serialization import save as save
    from minigrad.amp import GradScaler as GradScaler
    from minigrad.amp import autocast as autocast
    from minigrad.amp._autocast import get_autocast_dtype as get_autocast_dtype
    from minigrad.amp._autocast import is_autocast_enabled as is_autocast_enabled
    from minigrad.nn.functional import cosine_similarity as cosine_similarity
    from minigrad.nn.functional import pairwise_distance as pairwise_distance

_explain_what_tensors_lack()
_load_lazily(
    __name__,
    "accelerator amp backends cpu cuda datasets distributed distributions hub linalg lr mps "
    "multiprocessing nn onnx optim profiler random serialization static testing train transforms "
    "utils version",
    GradScaler="amp",
    as_torch="_facade",
    autocast="amp",
    get_autocast_dtype="amp._autocast",
    is_autocast_enabled="amp._autocast",
    compile="_compile.compiled",
    EagerFallbackWarning="_compile.compiled",
    cosine_similarity="nn.functional",
    load="_serialization",
    pairwise_distance="nn.functional",
    save="_serialization",
)
