"""Draw the results of compare.py: each engine's speed, as a multiple of eager PyTorch's."""

from __future__ import annotations

import matplotlib
from matplotlib.figure import Figure

COLOURS = {
    "torch-eager": "#bdbdbd",
    "torch-nhwc": "#969696",
    "torch-graph": "#7d7d7d",
    "torch-module": "#636363",
    "torch-step": "#636363",
    "release-static": "#a6bddb",
    "minigrad-module": "#3690c0",
    "torch-compile": "#636363",
    "jax": "#e6a23c",
    "minigrad-eager": "#74a9cf",
    "minigrad-static": "#0b62a4",
}


def draw(speedups: dict[str, dict[str, float]], path: str) -> None:
    """A panel for each workload, with a bar for each engine."""
    figure = Figure(figsize=(9, 0.3 + 1.9 * -(-len(speedups) // 3)), layout="constrained")
    figure.suptitle("Training steps per second, as a multiple of eager PyTorch's", fontsize=11)
    for place, (name, by_engine) in enumerate(speedups.items(), 1):
        axes = figure.add_subplot(-(-len(speedups) // 3), 3, place)
        colours = [COLOURS[engine] for engine in by_engine]
        bars = axes.barh(list(by_engine), list(by_engine.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=9)
        axes.set(title=name, xticks=[], xlim=(0, 1.2 * max(by_engine.values())))
        axes.tick_params(left=False, labelsize=9)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "minigrad"}):
        figure.savefig(path, metadata={"Date": None})
