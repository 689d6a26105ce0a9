"""Modules that take part in saving and loading their state, by overrides and by hooks."""

import copy
import importlib

import pytest
from train.models import quiet_trainer

import minigrad as m
from minigrad import nn


class Renamed(nn.Linear):
    """Version 1 called its weight `w`, and kept half of it. `gain` is no tensor."""

    _version = 2

    def __init__(self):
        super().__init__(2, 2)
        self.gain = 1.0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "gain"] = self.gain

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = 2 * state.pop(prefix + "w")
        self.gain = state.pop(prefix + "gain", 0.0)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.total = self.weight.sum().item()


def network():
    return nn.Sequential(Renamed(), nn.BatchNorm1d(2), nn.Linear(2, 2))


def values(module):
    return {k: x.tolist() if m.is_tensor(x) else x for k, x in module.state_dict().items()}


def test_overrides_save_and_load_with_the_versions():
    source, target = network(), network()
    source[0].gain = 3.0
    state = source.state_dict()
    assert state._metadata == {
        k: {"version": v} for k, v in {"": 1, "0": 2, "1": 2, "2": 1}.items()
    }
    assert not any(target.load_state_dict(state))
    assert values(target) == values(source)
    assert target[0].total == source[0].weight.sum().item()
    assert "0.gain" in state

    old = {**state, "0.w": m.ones(2, 2)}
    del old["0.weight"]
    target.load_state_dict(old)
    assert target[0].weight.tolist() == [[2, 2], [2, 2]]


def test_the_keys_that_do_not_fit_are_reported_once():
    state = network().state_dict()
    del state["2.bias"]
    state.update({key: m.ones(1) for key in ("x", "0", "0.x", "3.weight", "2.weight.x")})
    missing, unexpected = network().load_state_dict(state, strict=False)
    assert (missing, unexpected) == (["2.bias"], ["x", "0", "3.weight", "0.x", "2.weight.x"])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", ["shape", "missing", "hook", "message"])
def test_a_load_that_fails_late_changes_nothing(fault, assign):
    def hook(module, state, prefix, metadata, strict, missing, unexpected, messages):
        target[1] = nn.BatchNorm1d(2)
        module.bias.data = m.zeros(2, dtype=m.float64)
        if fault == "hook":
            raise RuntimeError("no")
        if fault == "message":
            messages.append("no")

    target, state = network(), network().state_dict()
    target[2].register_load_state_dict_pre_hook(hook)
    state["0.gain"] = 5.0
    if fault == "shape":
        state["2.weight"] = m.ones(3)
    if fault == "missing":
        del state["2.weight"]
    before, parts = values(target), [*target.modules(), *target.parameters()]
    with pytest.raises(RuntimeError):
        target.load_state_dict(state, assign=assign)
    assert values(target) == before
    assert not hasattr(target[0], "total")
    assert [*map(id, target.modules()), *map(id, target.parameters())] == [*map(id, parts)]
    assert target(m.ones(3, 2)).dtype is m.float32


def test_assigning_through_an_override_keeps_ties():
    target, state = network(), network().state_dict()
    target[2].weight = target[0].weight
    target.load_state_dict(state, assign=True)
    assert target[2].weight is target[0].weight
    assert target[0].weight.data_ptr() == state["2.weight"].data_ptr()


def test_hooks_get_pytorchs_arguments_and_can_be_removed():
    net, seen = nn.Sequential(layer := nn.Linear(1, 1)), []

    def rename(module, state, prefix, metadata):
        state[prefix + "b"] = state.pop(prefix + "bias")

    def forgive(module, keys):
        seen.append((module, copy.deepcopy(tuple(keys))))
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    handles = [
        layer.register_state_dict_pre_hook(lambda *args: seen.append(args)),
        layer.register_state_dict_post_hook(rename),
        net._register_state_dict_hook(lambda module, state, *rest: dict(state)),
        layer.register_load_state_dict_pre_hook(lambda *args: seen.append(args[0:3:2])),
        layer._register_load_state_dict_pre_hook(lambda *args: seen.append(args[1:4:2])),
        net.register_load_state_dict_post_hook(forgive),
    ]
    state = net.state_dict()
    assert (type(state), list(state)) == (dict, ["0.weight", "0.b"])
    net.load_state_dict(state)
    assert seen == [(layer, "0.", False), (layer, "0."), ("0.", True), (net, (["0.bias"], ["0.b"]))]
    for handle in handles:
        handle.remove()
    assert list(net.state_dict()) == ["0.weight", "0.bias"]


def test_a_copys_hooks_get_the_copy():
    layer = nn.Linear(1, 1)
    layer.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "seen", True))
    (twin := copy.deepcopy(layer)).load_state_dict(layer.state_dict())
    assert (twin.seen, hasattr(layer, "seen")) == (True, False)


def test_a_post_hook_must_not_return_anything():
    layer = nn.Linear(1, 1)
    with layer.register_state_dict_post_hook(lambda *args: {}), pytest.raises(RuntimeError):
        layer.state_dict()
    layer.register_load_state_dict_post_hook(lambda *args: 1)
    with pytest.raises(AssertionError, match="must return None"):
        layer.load_state_dict(layer.state_dict())


def test_to_empty_keeps_the_objects_and_not_their_memory():
    layer = nn.Linear(2, 2)
    weight, old = layer.weight, layer.weight.detach()
    assert layer.to_empty(device="cpu").weight is weight
    assert weight.requires_grad
    assert weight.data_ptr() != old.data_ptr()


def test_an_empty_module_dict_does_not_update():
    class Collection(nn.ModuleDict):
        def update(self, *args):
            raise AssertionError

    assert len(Collection()) == 0


def test_each_layer_has_one_of_pytorchs_paths():
    files = {
        name: importlib.import_module(f"minigrad.nn.modules.{name}") for name in nn.modules._FILES
    }
    for name, kind in vars(nn).items():
        if isinstance(kind, type) and issubclass(kind, nn.Module):
            assert sum(getattr(file, name, None) is kind for file in files.values()) == 1, name
    assert isinstance(nn.Conv1d(1, 1, 1), nn.modules.conv._ConvNd)
    assert nn.modules.loss._WeightedLoss(m.ones(2)).state_dict().keys() == {"weight"}


def test_a_programs_file_has_what_an_override_adds(tmp_path):
    def compiled():
        (step := m.compile(net := network().eval()))(m.ones(3, 2))
        return net, step.program

    (source, program), (target, other) = compiled(), compiled()
    source[0].gain = 3.0
    m.static.save(program, tmp_path / "state")
    m.static.load(other, tmp_path / "state")
    assert values(target) == values(source)


class Trained(m.train.TrainModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return m.optim.SGD(self.parameters(), 0.1)


def test_the_trainers_checkpoint_keeps_the_versions(tmp_path):
    path, batches, model = tmp_path / "a.ckpt", [m.randn(3, 2)], Trained()
    model.net[0].gain = 3.0
    (trainer := quiet_trainer(max_epochs=1)).fit(model, batches)
    trainer.save_checkpoint(path)
    quiet_trainer(max_epochs=1).fit(resumed := Trained(), batches, ckpt_path=path)
    assert values(Trained.load_from_checkpoint(path)) == values(resumed) == values(model)
