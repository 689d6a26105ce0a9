"""Whole modules come back, and no code that a file names is imported or called."""

import collections
import contextlib
import dataclasses
import enum
import functools
import os
import pickle
import pickletools
import sys

import numpy as np
import pytest
from test_serialization import described, loaded, saved
from test_torch_files import archive, call, op, records_of, zipped

import minigrad
import minigrad.nn.functional as F
from minigrad import nn, serialization
from minigrad.serialization import Unknown, safe_globals

calls = []


class Net(nn.Module):
    class Head(nn.Linear):
        pass

    def __init__(self):
        super().__init__()
        calls.append("init")
        self.embed, self.rnn, self.head = nn.Embedding(5, 4), nn.LSTM(4, 4), Net.Head(4, 5)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")
        self.head.weight = self.embed.weight
        self.register_buffer("scale", minigrad.tensor(2.0), persistent=False)
        self.steps = [minigrad.tanh, functools.partial(F.leaky_relu, negative_slope=0.3)]
        self.head.steps, self.head.owners, self.norm = self.steps, [self], nn.LayerNorm
        self.counts = collections.defaultdict(int)

    def forward(self, tokens):
        x = self.block(self.rnn(self.embed(tokens))[0])
        for step in self.steps:
            x = step(x)
        return self.head(x) * self.scale


class Mode(str, enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    width: int
    mode: Mode = Mode.FAST


class Restoring(nn.Module):
    def __setstate__(self, state):
        calls.append("setstate")
        super().__setstate__(state)


class Settings(dict):
    pass


def holding(value):
    module = nn.Linear(1, 1)
    module.held = value
    return module


@pytest.mark.parametrize("wrap", [lambda x: x, minigrad.compile], ids=["plain", "compiled"])
def test_a_model_comes_back_whole_without_a_call(wrap):
    model, tokens = Net().eval(), minigrad.tensor([[1, 2], [3, 4]])
    model.rnn.train().requires_grad_(False)
    content = saved({"model": wrap(model)})
    calls.clear()
    got = loaded(content)["model"]
    assert (calls, type(got), repr(got)) == ([], Net, repr(model))
    assert described(got.state_dict(keep_vars=True)) == described(model.state_dict(keep_vars=True))
    assert [x.training for x in got.modules()] == [x.training for x in model.modules()]
    assert got.head.weight is got.embed.weight and got.head.owners[0] is got
    assert got.head.steps is got.steps and got.norm is nn.LayerNorm and got.counts["new"] == 0
    assert minigrad.equal(got(tokens), model(tokens))
    minigrad.testing.assert_close(minigrad.compile(got)(tokens), model(tokens))
    got._modules["head"] = other = nn.Identity()
    assert got.head is other


def test_other_classes_and_functions_need_the_users_word():
    content = saved(holding([Config(3), holding]))
    with pytest.raises(ValueError, match=r"needs '\S+\.Config', '\S+\.Mode'.*safe_globals"):
        loaded(content)
    with safe_globals([Config, Mode, holding]):
        assert loaded(content).held == [Config(3), holding]
        assert loaded(saved(Config(2))) == Config(2)
    assert serialization.get_safe_globals() == []


def test_a_plain_object_is_saved_beside_a_model_too():
    content = saved([nn.ReLU(), Config(np.dtype("f4"))])
    with pytest.raises(ValueError, match="safe_globals"):
        loaded(content)
    with safe_globals([Config, Mode]):
        assert loaded(content)[1] == Config(np.dtype("f4"))


def test_numpys_default_generator_goes_on_where_it_was():
    (generator := np.random.default_rng(1)).integers(9, size=3, dtype="u4")
    got, again = loaded(saved([generator, generator]))
    assert got is again and got.random(dtype="f4") == generator.random(dtype="f4")


def test_a_weight_norm_comes_back():
    model = nn.utils.weight_norm(nn.utils.weight_norm(Net.Head(3, 2)), "bias", None)
    got, x = loaded(saved(model)), minigrad.randn(4, 3)
    assert isinstance(got, Net.Head) and described(got.state_dict()) == described(
        model.state_dict()
    )
    assert minigrad.equal(got(x), model(x))
    got.weight_g.data *= 2
    assert minigrad.equal(got.weight, 2 * model.weight)


class Registers(nn.Linear):
    def __init_subclass__(cls):
        calls.append("subclass")


class Meta(type):
    def __init__(cls, *args):
        calls.append("metaclass")


class Registered(nn.Linear, metaclass=Meta):
    pass


def test_a_weight_norm_runs_no_code_of_its_class():
    calls.clear()
    assert loaded(saved(nn.utils.weight_norm(Registers(3, 2)))).weight.shape == (2, 3)
    assert not calls
    content = saved(nn.utils.weight_norm(Registered(3, 2)))
    with pytest.raises(ValueError, match="metaclass of Registered"):
        loaded(content)
    with safe_globals([Registered]):
        assert loaded(content).weight.shape == (2, 3)


def test_a_class_that_has_moved_is_given_with_its_old_name():
    serialization.add_safe_globals([(Config, "old.Config")])
    try:
        content = archive(b"cold\nConfig\n)\x81" + op({"width": 2}) + b"b")
        assert loaded(content) == Config(2)
    finally:
        serialization.clear_safe_globals()
    with pytest.raises(ValueError, match=r"old\.Config"):
        loaded(content)


def test_a_setstate_runs_only_if_it_is_allowed():
    content = saved(Restoring())
    calls.clear()
    with pytest.raises(ValueError, match=r"safe_globals\(\[Restoring\]\)"):
        loaded(content, weights_only=False)
    assert calls == []
    with safe_globals([Restoring]):
        assert loaded(content).training and calls == ["setstate"]


def test_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "unseen.py").write_text("from minigrad.nn import Linear as Net")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys.modules[__name__], "__getattr__", calls.append, raising=False)
    calls.clear()
    for module in "unseen", __name__:
        with pytest.raises(ValueError, match=r"\.Lazy'.*Import it first"):
            loaded(archive(f"c{module}\nLazy\n)\x81".encode("latin-1")))
    assert "unseen" not in sys.modules and "Lazy" not in calls


@pytest.mark.parametrize(
    "code",
    [
        call(f"{__name__}.Net"),
        call(f"{__name__}.holding", op(1)),
        call("torch.nn.Linear", op(1), op(1)),
        call("torch.nn.functional.relu", op(1)),
        call("functools.partial", f"c{__name__}\nNet\n".encode()) + b")R",
        b"ctorch\nload\n",
        call("builtins.getattr", f"c{__name__}\nos\n".encode(), op("mkdir")),
    ],
)
def test_nothing_is_called(code):
    calls.clear()
    with safe_globals([holding]), pytest.raises(ValueError, match="cannot read"):
        loaded(archive(code), weights_only=False)
    assert calls == []


def hooked():
    (module := nn.ReLU()).register_forward_hook(print)
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (hooked, "ReLU at obj: it has hooks"),
        (lambda: nn.utils.spectral_norm(nn.Linear(1, 1)), "spectral_norm"),
        (lambda: type("Local", (nn.Module,), {})(), "Local at obj: it is local"),
        (lambda: holding(lambda x: x), r"function at obj\['held'\]"),
        (lambda: holding(Settings(a=1)), "Settings at"),
        (lambda: holding(os.stat(".")), "stat_result at"),
    ],
)
def test_what_would_not_come_back_is_not_saved(make, message, tmp_path):
    with pytest.raises(TypeError, match=rf"{message}.*state_dict\(\)"):
        minigrad.save(make(), tmp_path / "model.pt")
    assert not os.listdir(tmp_path)


class TestSkippingUnknownClasses:
    def test_a_module_gives_its_state_dict(self):
        (model := Net()).config = Config(3)
        got = loaded(saved(model), skip_unknown=True)
        assert type(got) is nn.Module and got.config.state["width"] == 3
        assert described(got.state_dict()) == described(model.state_dict())

    @pytest.mark.parametrize("protocol", [2, 5])
    def test_plain_values_stay_and_nothing_runs(self, protocol, tmp_path):
        class Call:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "made"),)

        config = Config(3)
        config.parents = ([config],)
        value = {"epoch": 2, "hyper_parameters": Settings(lr=0.1, config=config), "call": Call()}
        value |= {Mode.FAST: np.array(["a"]), "groups": collections.defaultdict(Net, a=1)}
        got = loaded(zipped({"data.pkl": pickle.dumps(value, protocol)}), skip_unknown=True)
        epoch, settings, called, texts, groups = got.values()
        assert (epoch, settings["lr"], groups, type(texts)) == (2, 0.1, {"a": 1}, Unknown)
        assert settings["config"].state["parents"][0][0] is settings["config"]
        assert (repr(called), called.args) == ("Unknown('posix.mkdir')", (str(tmp_path / "made"),))
        assert not os.listdir(tmp_path)

    def test_damage_is_still_refused(self):
        with pytest.raises(ValueError, match="checksum"):
            loaded(saved(["text"]).replace(b"text", b"test"), skip_unknown=True)
        with pytest.raises(ValueError, match="truncated or corrupt"):
            loaded(archive(b"cnowhere\nNet\n\xff"), skip_unknown=True)


class Hashed(nn.Module):
    pass


def test_a_keys_own_hash_is_never_called(monkeypatch):
    value, hashed = {(Hashed(), 1): 2}, []
    data = saved(value)
    monkeypatch.setattr(Hashed, "__hash__", lambda self: hashed.append(self) or 0, raising=False)
    with pytest.raises(ValueError, match="__hash__"):
        loaded(data)
    assert list(loaded(data, skip_unknown=True).values()) == [2] and not hashed
    with pytest.raises(TypeError, match="__hash__"):
        saved(value)


class Spy(nn.Module, collections.abc.Sequence):
    """Notes each use of a special method."""

    __hash__ = nn.Module.__hash__


for _name in [
    "bool",
    "contains",
    "eq",
    "float",
    "format",
    "getitem",
    "index",
    "iter",
    "len",
    "lt",
    "repr",
    "str",
]:
    setattr(Spy, f"__{_name}__", lambda self, *args, name=_name: calls.append(name))
Spy.__abstractmethods__ = frozenset()


def test_no_special_method_runs_wherever_a_file_puts_a_module():
    layers = [nn.RNNCell(1, 1), nn.Upsample(2), holding(Config(1)), holding(Net().steps)]
    layers[0].register_buffer("kept", minigrad.ones(1), persistent=False)
    plain = [np.ones(1), np.float32(1), minigrad.Size([1]), collections.defaultdict(int), {1}, 1j]
    records = records_of(saved([Spy(), layers[0], layers[1:], plain, minigrad.device("cpu")]))
    name = next(name for name in records if name.endswith("data.pkl"))
    code, ops = records[name], list(pickletools.genops(records[name]))
    made = next(n for n, (opcode, *_) in enumerate(ops) if opcode.name == "NEWOBJ")
    whole = next(n for n, (opcode, *_) in enumerate(ops) if opcode.name == "BUILD")
    spy, accepted = pickle.POP + pickle.BINGET + bytes([ops[made + 1][1]]), 0
    calls.clear()
    for _, _, at in ops[whole + 1 :]:
        with safe_globals([Config, Mode]), contextlib.suppress(ValueError):
            loaded(zipped(records | {name: code[:at] + spy + code[at:]}))
            accepted += 1
        assert calls == [], at
    assert accepted > 10  # as the value of an attribute, say


def test_parameters_keep_their_attributes_and_containers_their_identity():
    model, shared = nn.Linear(1, 1), [1]
    model.weight.need_clip, model.bias.tags = False, {"no_decay"}
    back, first, second = loaded(saved([model, shared, shared]))
    assert back.weight.need_clip is False and back.bias.tags == {"no_decay"} and first is second


def test_a_dict_that_would_lose_an_attribute_is_refused():
    settings = type("Settings", (dict,), {})(rate=1)
    settings.rate, settings.name = 1, "first"
    with pytest.raises(TypeError, match="the attribute 'name' of the Settings"):
        saved(settings)
