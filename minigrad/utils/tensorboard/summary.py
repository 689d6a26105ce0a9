"""The records of an event file that tensorboardX lacks, or makes with other arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minigrad._system.lazy import import_extra
from minigrad._system.validation import plain

__all__ = ["hparams"]

_x = import_extra("tensorboardX", "utils.tensorboard", "tensorboard", ModuleNotFoundError)


def hparams(
    hparam_dict: Mapping[str, Any],
    metric_dict: Mapping[str, Any],
    hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
) -> tuple[Any, Any, Any]:
    """The three summaries that describe a run: its experiment, its start and its end."""
    if not isinstance(hparam_dict, Mapping) or not isinstance(metric_dict, Mapping):
        raise TypeError("hparams: expected a dict of settings and a dict of metrics")
    settings = {name: plain(value) for name, value in hparam_dict.items()}
    for name, value in settings.items():
        if isinstance(value, list) and len(value) == 1:
            settings[name] = value = value[0]
        if not isinstance(value, int | float | str | None) and not callable(value):
            raise ValueError(f"hparams: {name!r} must be a number or a text, got {value!r}")
    experiment, start, end = _x.summary.hparams(settings, metric_dict)
    plugin = experiment.value[0].metadata.plugin_data
    content = _x.proto.plugin_hparams_pb2.HParamsPluginData.FromString(plugin.content)
    for setting in content.experiment.hparam_infos:
        if setting.name in (hparam_domain_discrete or {}):
            setting.domain_discrete.extend(plain((hparam_domain_discrete or {})[setting.name]))
    plugin.content = content.SerializeToString()
    return experiment, start, end


def _tensor(tag: str, array: np.ndarray[Any, Any], plugin: str) -> Any:
    """A summary of all the elements, for the dashboard of that name."""
    kinds = dict(float32="FLOAT", float64="DOUBLE", float16="HALF")
    summary = _x.proto.summary_pb2.Summary()
    value = summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = f"DT_{kinds.get(array.dtype.name, array.dtype.name.upper())}"
    value.tensor.tensor_content = array.astype(array.dtype.newbyteorder("<")).tobytes()
    for size in array.shape:
        value.tensor.tensor_shape.dim.add(size=size)
    return summary
