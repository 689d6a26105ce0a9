"""The benchmarks' networks train as in PyTorch, by the benchmarks' own standard."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["policy", "mlp", "lenet", "rnn", "gpt", "resnet"])
def test_gradients_and_losses_in_both_modes(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from compare import REFERENCE, disagreement, measure

    reference = measure(REFERENCE, name, {}, "cpu", 0, tmp_path)
    for engine in ("minigrad-eager", "minigrad-static"):
        assert disagreement(measure(engine, name, {}, "cpu", 0, tmp_path), reference) is None


@pytest.mark.parametrize("name", ["mlp", "gpt"])
def test_bfloat16_is_used_and_stays_near_float32(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from compare import REFERENCE, disagreement, measure

    reference = measure(REFERENCE, name, {}, "cpu", 0, tmp_path)
    result = measure("minigrad-static", name, {}, "cpu", 0, tmp_path, "bfloat16")
    assert disagreement(result, reference) is None
    assert disagreement({**result, "tolerances": reference["tolerances"]}, reference) is not None
