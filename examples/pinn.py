"""Solve the heat equation with a network that is shown the equation, but never its solution.

A rod from x = 0 to 1 has both ends held at 0. Its temperature u(x, t) obeys u_t = D u_xx.
"""

import argparse
import math

import minigrad
from minigrad import lr, nn, optim

DIFFUSIVITY, WIDTH, POINTS = 0.05, 32, 256
WAVES = {1: 1.0, 3: 0.5}  # the temperature at t = 0, as the height of each sine wave


def initial(x):
    return sum(height * (n * math.pi * x).sin() for n, height in WAVES.items())


def exact(x, t):
    """Each wave fades at a rate of its own. Only the final check uses this."""
    return sum(
        height * (n * math.pi * x).sin() * (-DIFFUSIVITY * (n * math.pi) ** 2 * t).exp()
        for n, height in WAVES.items()
    )


class Temperature(nn.Module):
    """Is right at t = 0 and at both ends by construction, so only the equation is left to learn."""

    def __init__(self):
        super().__init__()
        self.change = nn.Sequential(
            nn.Linear(2, WIDTH), nn.Tanh(),
            nn.Linear(WIDTH, WIDTH), nn.Tanh(),
            nn.Linear(WIDTH, WIDTH), nn.Tanh(),
            nn.Linear(WIDTH, 1),
        )  # fmt: skip

    def forward(self, x, t):
        centred = 4 * minigrad.cat([x, t], dim=1) - 2
        return initial(x) + 4 * x * (1 - x) * t * self.change(centred)


def derivatives(y, *variables):
    """Points do not affect each other, so the gradient of the sum has each one's derivative."""
    return minigrad.autograd.grad(y.sum(), variables, create_graph=True)


def residual(model):
    """How far the model is from obeying the equation, at new random points."""
    x, t = (minigrad.rand(POINTS, 1, requires_grad=True) for _ in range(2))
    u_x, u_t = derivatives(model(x, t), x, t)
    (u_xx,) = derivatives(u_x, x)
    return ((u_t - DIFFUSIVITY * u_xx) ** 2).mean()


@minigrad.no_grad()
def relative_error(model):
    axis = minigrad.linspace(0, 1, 51)
    x, t = (grid.reshape(-1, 1) for grid in minigrad.meshgrid(axis, axis, indexing="ij"))
    return ((model(x, t) - exact(x, t)).norm() / exact(x, t).norm()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["eager", "static"], default="eager")
    parser.add_argument("--steps", type=int, default=3000, help="default: 3000")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    minigrad.manual_seed(0)
    model = Temperature()
    optimizer = optim.Adam(model.parameters(), lr=lr.CosineAnnealingDecay(0.01, args.steps))

    def train_step():
        optimizer.zero_grad()
        loss = residual(model)
        loss.backward()  # a third derivative, through the two above
        optimizer.step()
        return loss

    if args.mode == "static":
        train_step = minigrad.compile(train_step)
    for step in range(args.steps):
        loss = train_step()
        if step % 250 == 0:
            print(f"step {step}: residual {loss.item():.6f}")
    print(f"error against the exact solution: {relative_error(model):.3%}")


if __name__ == "__main__":
    main()
