import torch
from sides import fill, gradients, randn
from torch import nn
from torchdiffeq import odeint, odeint_adjoint, odeint_event


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, t, y):
        if isinstance(y, tuple):
            return self.net(y[0]) * t.cos(), -y[1] * y[0].mean()
        return self.net(y) * t.cos()


def solved(solver, dtype=torch.float64, times=(0.0, 0.4, 1.0), **options):
    field = fill(Field()).to(dtype)
    start = randn(2, 3, dtype=dtype).requires_grad_()
    times = torch.tensor(times, dtype=dtype, requires_grad=True)
    (path := solver(field, start, times, **options)).square().sum().backward()
    return path, start.grad, times.grad, gradients(field)


def case_fixed_steps():
    methods = "euler", "midpoint", "heun3", "rk4", "explicit_adams", "implicit_adams"
    return {x: solved(odeint, method=x, options={"step_size": 0.1}) for x in methods}


def case_adaptive_steps():
    methods = "dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun"
    return {x: solved(odeint, method=x, rtol=1e-4, atol=1e-5) for x in methods}


def case_adjoint():
    return [
        solved(odeint_adjoint),
        solved(odeint_adjoint, times=(1.0, 0.0), adjoint_options={"norm": "seminorm"}),
        solved(odeint_adjoint, torch.float32, method="rk4"),
        solved(odeint_adjoint, torch.float32),
    ]


def case_a_tuple_as_the_state():
    field, start = fill(Field()), (randn(2, 3).requires_grad_(), randn(4).requires_grad_())
    paths = odeint_adjoint(field, start, torch.linspace(0, 1, 3))
    sum(path.sin().sum() for path in paths).backward()
    return paths, [x.grad for x in start], gradients(field)


def case_an_event():
    def falling(t, y):
        return torch.stack([y[1], y.new_tensor(-9.8)])

    start = torch.tensor([10.0, 0.0], dtype=torch.float64, requires_grad=True)
    time, path = odeint_event(falling, start, start.new_zeros(()), event_fn=lambda t, y: y[0])
    return time, path, torch.autograd.grad(time, start)
