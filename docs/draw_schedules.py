"""Draws schedules.svg, which is next to this file. Run it after changing a schedule."""

from pathlib import Path

from minigrad import lr

STEPS, COLUMNS = 60, 4
WIDTH, HEIGHT, CELL_WIDTH, CELL_HEIGHT = 180, 60, 204, 96

SCHEDULES = [
    lr.PiecewiseDecay([20, 40], [1, 0.6, 0.1]),
    lr.StepDecay(1, 12, 0.6),
    lr.MultiStepDecay(1, [30, 45, 52], 0.4),
    lr.ReduceOnPlateau(1, factor=0.5, patience=9),
    lr.NaturalExpDecay(1, 10, 0.5),
    lr.ExponentialDecay(1, 10, 0.6, staircase=True),
    lr.InverseTimeDecay(1, 10, 1.5),
    lr.PolynomialDecay(1, 25, 0.05, power=2, cycle=True),
    lr.CosineDecay(1, 5, 10),
    lr.CosineAnnealingDecay(1, 50, 0.1),
    lr.CosineAnnealingWarmRestarts(1, 9, 2),
    lr.CyclicDecay(0.1, 1, 8, mode="triangular2"),
    lr.NoamDecay(64, 10),
    lr.LinearWarmup(lr.CosineAnnealingDecay(1, 45), 12, 0, 1),
    lr.WarmupStableDecay(1, 8, 30, 15, 0.1),
    lr.OneCycleDecay(1, 60),
    lr.AnnealingDecay(1, 8, 40),
    lr.SequentialDecay([lr.CosineAnnealingDecay(1, 25), lr.StepDecay(0.7, 10, 0.5)], [30]),
    lr.LambdaDecay(1, lambda n: 1 - (n / STEPS) ** 3),
]


def rates(decay):
    decay = decay.clone()
    for n in range(STEPS + 1):
        yield decay.value_at(decay.begin + n)
        if isinstance(decay, lr.ReduceOnPlateau):
            decay.observe(max(15 - n, 1))


def panel(position, decay):
    row, column = divmod(position, COLUMNS)
    values = list(rates(decay))
    # The small shift keeps a last bit, which differs between machines, from changing a digit.
    heights = [HEIGHT * (1 - value / max(values)) + 1e-6 for value in values]
    points = " ".join(f"{n * WIDTH // STEPS},{y:.1f}" for n, y in enumerate(heights))
    return (
        f'<g transform="translate({12 + column * CELL_WIDTH} {26 + row * CELL_HEIGHT})">'
        f'<text y="-9">{type(decay).__name__}</text>'
        f'<path d="M0 0V{HEIGHT}H{WIDTH}"/><polyline points="{points}"/></g>'
    )


def draw():
    rows = -(-len(SCHEDULES) // COLUMNS)
    size = f'width="{COLUMNS * CELL_WIDTH}" height="{rows * CELL_HEIGHT + 4}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        "<style>text{font:12px sans-serif;fill:#222}path{fill:none;stroke:#bbb}"
        "polyline{fill:none;stroke:#1f6feb;stroke-width:1.5}</style>",
        f'<rect {size} fill="#fff"/>',
        *(panel(position, decay) for position, decay in enumerate(SCHEDULES)),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("schedules.svg").write_text(draw(), "utf-8")
