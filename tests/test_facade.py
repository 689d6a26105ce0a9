"""`import torch` gives minigrad where that was asked for, and nowhere else."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import minigrad
from minigrad import nn
from minigrad._facade import SITE, extras

ROOT = Path(minigrad.__file__).parent.parent


@pytest.fixture
def python(tmp_path):
    """Runs a script beside a stand-in for an installed PyTorch."""
    (tmp_path / "installed").mkdir()
    (tmp_path / "installed" / "torch.py").write_text("__version__ = 'real'")
    paths = os.pathsep.join([str(tmp_path / "installed"), str(ROOT)])

    def run(code, *command, status=0):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        child = subprocess.run(
            [sys.executable, *(command or ["-m", "minigrad", "run", "script.py"])],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
        assert child.returncode == status, child.stderr
        return (child.stderr if status else child.stdout).splitlines()

    return run


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]])
def test_a_script_gets_its_arguments_and_pythons_options(python, target):
    code = "import sys, torch; print(__name__, sys.argv[1:], torch.__version__, __debug__)"
    lines = python(code, "-O", "-m", "minigrad", "run", *target, "-h", "a b", "-m")
    assert lines == ["__main__ ['-h', 'a b', '-m'] 2.13.0+minigrad False"]


def test_a_script_ends_as_it_would_alone(python):
    python("raise SystemExit(7)", status=7)
    python("import os; os.kill(os.getpid(), 15)", status=-signal.SIGTERM)
    assert not any("runpy" in line for line in python("1 / 0", status=1))
    assert "needs a script" in python("", "-m", "minigrad", "run", status=2)[-1]


def test_options_that_would_give_the_real_one_are_refused(python):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import minigrad; minigrad.as_torch()"
    assert "-E" in python(code, "-E", "script.py", status=1)[-1]


def test_a_plain_import_does_none_of_it(python):
    code = (
        "import sys, minigrad, torch; print(torch.__version__, 'minigrad._facade' in sys.modules)"
    )
    assert python(code, "script.py") == ["real False"]


def test_as_torch_may_be_repeated_but_not_follow_the_real_one(python):
    code = "import minigrad; first = minigrad.as_torch(); import torch\n"
    assert python(code + "print(first is torch is minigrad.as_torch())", "script.py") == ["True"]
    assert "imported already" in python("import torch\n" + code, "script.py", status=1)[-1]


@pytest.mark.parametrize("command", [[], ["script.py", "by a call"]])
def test_it_reaches_every_kind_of_child(python, command):
    code = """
        import multiprocessing, subprocess, sys
        if __name__ == "__main__" and sys.argv[1:]:
            import minigrad
            minigrad.as_torch()
        import torch

        def version(_=None):
            return str(torch.__version__)

        if __name__ == "__main__":
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                print(pool.apply(version))
            print(*torch.utils.data.DataLoader(
                [0], num_workers=1, collate_fn=version, multiprocessing_context="spawn"
            ), flush=True)
            subprocess.run([sys.executable, "-c", "import torch; print(torch.__version__)"])
    """
    assert python(code, *command) == [extras.VERSION] * 3


def test_it_reaches_the_trainers_ranks(python):
    code = """
        import torch
        from minigrad import train

        class Model(train.TrainModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch, batch_idx):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = train.Trainer(
            devices=2, max_epochs=1, logger=False, enable_progress_bar=False,
            enable_checkpointing=False, enable_model_summary=False,
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
        print(f"{trainer.global_rank} {torch.__version__}\\n", end="")
    """
    assert sorted(python(code)) == [f"{rank} {extras.VERSION}" for rank in (0, 1)]


def test_a_run_under_it_resumes_with_a_dtype_that_it_has_kept(python):
    python("""
        import torch
        from minigrad import train

        class Model(train.TrainModule):
            def __init__(self):
                super().__init__()
                self.layer, self.kind = torch.nn.Linear(1, 1), None
            def training_step(self, batch, batch_idx):
                self.kind = self.kind or batch.dtype
                return self.layer(batch.float()).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        train.Trainer(max_epochs=1).fit(Model(), [torch.ones(1).half()])
        train.Trainer(max_epochs=2).fit(model := Model(), [torch.ones(1)], ckpt_path="last")
        assert model.kind is torch.float16
    """)


def test_its_modules_show_minigrads_names_and_patch_nothing(python):
    python("""
        import importlib.metadata, importlib.util, pickle
        import minigrad, torch, torch.nn.functional as F
        from torch.utils.data import *

        assert torch.Tensor is minigrad.Tensor and F.relu is minigrad.nn.functional.relu
        assert DataLoader is minigrad.utils.data.DataLoader and torch.compile is minigrad.compile
        assert torch._C is not minigrad._C and not hasattr(torch, "_ops")
        assert torch.nn.Conv3d and not hasattr(minigrad.nn, "Conv3d")
        assert not hasattr(minigrad, "jit") and minigrad.__version__ != torch.__version__
        assert importlib.metadata.version("torch") == torch.__version__ == torch.version.__version__
        assert "2.9" < torch.__version__ < (2, 14) and torch.__version__ >= "2.13.0"
        assert importlib.util.find_spec("torch.nn") and not importlib.util.find_spec("torch.sparse")
        assert "Linear" in dir(torch.nn)
    """)


def test_names_are_also_in_the_files_where_pytorch_defines_them(python):
    python("""
        import importlib, minigrad, torch
        import torch.nn.utils.weight_norm as weight_norm
        from torch.nn.utils.spectral_norm import spectral_norm
        from torch.optim.adamw import AdamW
        from minigrad._facade import extras

        assert weight_norm is torch.nn.utils.weight_norm is minigrad.nn.utils.weight_norm
        assert spectral_norm is torch.nn.utils.spectral_norm and AdamW is minigrad.optim.AdamW
        assert torch.nn.utils.clip_grad.clip_grad_norm_ is minigrad.nn.utils.clip_grad_norm_
        for home, files in extras.FILES.items():
            for file in files.split():
                assert importlib.import_module(f"{home}.{file}").__name__ == f"{home}.{file}"
        assert callable(torch.autograd.gradcheck) and callable(torch.multiprocessing.spawn)
        assert not hasattr(torch.optim.adam, "adam")
    """)


def test_the_older_profiler_and_the_flags_of_absent_libraries(python):
    python("""
        import torch

        with torch.autograd.profiler.profile(record_shapes=True) as taken:
            with torch.autograd.profiler.record_function("block"), torch.backends.cudnn.flags():
                torch.ones(2).exp()
        assert {"block", "exp"} <= {event.name for event in taken.events()}
        with torch.autograd.profiler.profile(False, use_cuda=True) as taken:
            assert taken is None and not torch.backends.mkldnn.is_available()
    """)


def test_private_and_deprecated_names_that_are_real(python):
    python("""
        import pytest, torch
        from torch import nn

        xs = [torch.ones(2), torch.full((1,), 3.0)]
        torch._foreach_mul_(xs, 2)
        torch._foreach_add_(xs, [torch.ones(2), torch.ones(1)], alpha=3)
        assert [x.tolist() for x in torch._foreach_lerp(xs, [0 * x for x in xs], 0.5)] == [
            [2.5, 2.5], [4.5]
        ]
        with pytest.raises(ValueError):
            torch._foreach_add_(xs, [1])
        assert xs[0].tolist() == [5, 5] and xs[0].conj() is xs[0]
        assert nn.init.constant(xs[0], 7).tolist() == [7, 7]
        assert nn.functional.upsample(torch.ones(1, 1, 2), scale_factor=2).shape == (1, 1, 4)
    """)


def test_clipping_in_two_halves(python):
    python("""
        import torch
        from torch.nn.utils import clip_grads_with_norm_, get_total_norm

        a, b = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
        (3 * a + 4 * b).sum().backward()
        assert (total := get_total_norm([a.grad, b.grad])).item() == 5
        clip_grads_with_norm_([a, b], 1, total)
        torch.testing.assert_close(torch.cat([a.grad, b.grad]), torch.tensor([0.6, 0.8]))
    """)


def test_resizing_keeps_the_storage_and_fills_only_an_empty_one(python):
    python("""
        import pytest, torch

        x = torch.arange(6.0)
        assert x.resize_(2, 2).tolist() == [[0, 1], [2, 3]]
        assert x.resize_as_(torch.ones(6)).tolist() == [0, 1, 2, 3, 4, 5]
        assert x.new().resize_((3, 1)).fill_(1).tolist() == [[1]] * 3
        for tensor, size in (x, 7), (x, -1), (torch.ones(2, requires_grad=True), 1):
            with pytest.raises(RuntimeError, match="resize_"):
                tensor.resize_(size)
        assert x.shape == (6,)
    """)


def test_the_default_tensor_type_sets_the_dtype_or_nothing(python):
    python("""
        import pytest, torch

        torch.set_default_tensor_type("torch.DoubleTensor")
        assert torch.ones(1).dtype is torch.Tensor([1]).dtype is torch.float64
        for bad in torch.LongTensor, "torch.cuda.FloatTensor", "float":
            with pytest.raises((TypeError, ValueError, RuntimeError)):
                torch.set_default_tensor_type(bad)
        assert torch.get_default_dtype() is torch.float64
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.ones(1).dtype is torch.float32
    """)


def test_the_names_of_types_are_those_that_scripts_compare_with(python):
    python("""
        import io, torch

        x = torch.ones(2, dtype=torch.int64)
        assert str(x.dtype) == f"{x.dtype}" == "torch.int64" and x.type() == "torch.LongTensor"
        assert torch.ones(2).type(x.type()).dtype is x.dtype
        torch.save([x, x.dtype], file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()))[1] is x.dtype
    """)
    assert (str(minigrad.int64), minigrad.ones(1).type()) == (
        "minigrad.int64",
        "minigrad.FloatTensor",
    )


def test_flags_for_pytorchs_speed_are_taken_and_an_absent_class_explains_itself(python):
    code = """
        import torch._dynamo

        torch._dynamo.config.suppress_errors = True
        torch.backends.cuda.enable_flash_sdp(True)
        torch.nn.SyncBatchNorm.convert_sync_batchnorm
    """
    assert "lacks PyTorch's torch.nn.SyncBatchNorm" in python(code, status=1)[-1]


def test_a_first_use_inside_a_trace_is_replayed(python):
    python("""
        import torch

        @torch.compile(fullgraph=True)
        def f(x):
            if torch.jit.is_scripting() or hasattr(torch, "sparse") or hasattr(x, "to_sparse"):
                return x
            return torch.linalg.norm(torch.nn.functional.relu(x))

        assert [f(torch.tensor([-1.0, n])).item() for n in (2, 3, 4)] == [2, 3, 4]
        assert f.replayed and f.trace_count == 1
    """)


def test_harmless_names_leave_things_as_they_are(python):
    python("""
        import torch

        for thing in torch.nn.Identity(), abs, property(abs):
            assert torch.jit.script(thing) is torch.jit.unused(thing) is thing
            assert torch.jit.ignore(drop=True)(thing) is torch.compiler.disable()(thing) is thing
    """)


def test_an_absent_name_can_be_mentioned_but_not_used(python):
    python("""
        import typing, pytest, torch

        class Mine(torch.fx.Tracer): ...
        typing.Optional[torch.nn.Conv3d], torch.fx.Graph | None
        assert not isinstance(torch.nn.Conv2d(1, 1, 1), torch.nn.Conv3d)
        for use in Mine, lambda: torch.jit.trace(abs, 1), lambda: torch.nn.Conv3d(1, 1, 1):
            with pytest.raises(NotImplementedError, match="minigrad lacks PyTorch's torch"):
                use()
        for use in torch.ones, torch.ones(1).to:
            with pytest.raises(TypeError, match="minigrad lacks PyTorch's torch.uint16"):
                use(1, dtype=torch.uint16) if use is torch.ones else use(torch.uint16)
        for line in "torch.nn.Conv4d", "from torch.nn import Conv4d", "import torch.nn.Conv4d":
            with pytest.raises((AttributeError, ImportError), match="lacks.*nearest.*nn.Conv2d"):
                exec(line)
    """)


def test_the_meta_device_can_only_be_compared(python):
    python("""
        import pytest, torch

        x, meta = torch.ones(1), torch.device("meta")
        assert x.device != meta and meta.type == "meta" and meta == torch.device("meta")
        assert x.device == torch.device("cpu") and isinstance(x.device, torch.device | None)
        for use in x.to, torch.nn.Linear(1, 1).to, lambda device: torch.ones(1, device=device):
            with pytest.raises(RuntimeError, match="meta"):
                use(meta)
        with pytest.raises(NotImplementedError, match="meta device"), meta:
            pass
        moved = torch.compile(lambda x: x.to(torch.device("cpu")) + 1, fullgraph=True)
        assert moved(x).item() == moved(x).item() == 2
    """)


def test_saved_modules_and_the_version_come_back(python):
    python("""
        import io, torch

        class Net(torch.nn.Linear): ...
        torch.save([Net(1, 2), torch.__version__], file := io.BytesIO())
        layer = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
        with torch.serialization.safe_globals([layer]):
            net, version = torch.load(io.BytesIO(file.getvalue()))
        assert (type(net), net.out_features, version) == (Net, 2, torch.__version__)
    """)


def test_no_extra_name_hides_a_real_one(python):
    python("""
        from minigrad._facade import extras, modules

        for module in extras.MODULES:
            hidden = extras.members(module, ()).keys() & set(modules._known(module))
            assert hidden <= {"__version__", "device", "GradScaler"}, (module, hidden)
    """)


def test_the_metadata_has_the_same_version():
    (folder,) = Path(SITE).glob(f"torch-{extras.VERSION}.dist-info")
    assert f"Version: {extras.VERSION}\n" in (folder / "METADATA").read_text()


@pytest.mark.parametrize(
    ("line", "nearest"),
    [
        ("nn.Conv3d", "minigrad.nn.Conv2d"),
        ("nn.functional.avg_pool3d", "minigrad.nn.functional.avg_pool2d"),
        ("minigrad.jit", "minigrad.compile"),
        ("minigrad.ones(1).logaddexp2", "Tensor.logaddexp"),
        ("from minigrad.optim import NAdam", "minigrad.optim.Adam"),
    ],
)
def test_without_the_facade_a_lacking_name_points_to_the_nearest(line, nearest):
    kind = ImportError if line.startswith("from") else AttributeError
    with pytest.raises(kind, match=f"minigrad lacks.*The nearest that it has is {nearest}$"):
        exec(line, {"minigrad": minigrad, "nn": nn})


def test_a_lacking_member_is_not_listed_and_may_be_assigned():
    x = minigrad.ones(1)
    assert "svd" not in dir(x) and "sum" in dir(x) and not hasattr(x, "svd")
    x.mode = "mine"
    assert x.mode == "mine" and "mode" not in dir(minigrad.ones(1))


def test_a_scaler_for_a_gpu_that_is_absent_is_disabled(python):
    code = """
        import torch
        scalers = torch.cuda.amp.GradScaler(), torch.amp.GradScaler(), torch.GradScaler("cpu")
        scalers[0].load_state_dict({})
        print([scaler.scale(torch.ones(())).item() for scaler in scalers])
    """
    assert python(code) == ["[1.0, 1.0, 65536.0]"]


def test_what_a_class_lacks_is_named():
    for owner, name in (nn.ReLU(), "register_backward_hook"), (minigrad.Generator(), "clone_state"):
        with pytest.raises(AttributeError, match=f"minigrad lacks PyTorch's .*{name}"):
            getattr(owner, name)
