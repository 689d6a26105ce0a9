"""Modules, optimizers, distributions and autograd's tools compute where their operands are."""

import copy
import pickle

import pytest

import minigrad as m
from minigrad import autograd, nn, optim
from minigrad.nn.utils import rnn
from minigrad.testing import assert_close

OPTIMIZERS = [
    lambda params: optim.SGD(params, 0.1, momentum=0.9),
    lambda params: optim.Adam([{"params": [p]} for p in params], 0.1),
]


def same_on_both(compute):
    """Runs `compute(device)` with the other device as the default, so that a leak shows."""
    m.manual_seed(0)
    with m.device("cuda"):
        expected = compute("cpu")
    m.manual_seed(0)
    actual = compute("cuda")
    assert all(x.is_cpu for x in expected) and all(x.is_cuda for x in actual)
    assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)


def train(model, optimizer, steps=1):
    def closure():
        optimizer.zero_grad()
        loss = model(model.weight.new_tensor([[1, 2], [0, -1]])).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [*model.parameters()]


def test_a_module_moves_its_parameters_gradients_and_buffers_in_place():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model(m.rand(3, 2)).sum().backward()
    weight, before = model[0].weight, copy.deepcopy(model.state_dict())
    assert model.cuda() is model and model[0].weight is weight
    assert all(x.is_cuda for x in (weight.grad, *model.state_dict().values()))
    assert pickle.loads(pickle.dumps(model))[1].num_batches_tracked.is_cuda
    model.load_state_dict(before)
    assert weight.is_cuda
    assert_close(model.cpu().state_dict(), before)
    assert weight.grad.is_cpu


@pytest.mark.parametrize(
    "code",
    [
        "nn.LSTM(4, 2, bidirectional=True, **on)(x)[0]",
        "nn.GRUCell(4, 2, **on)(x[0])",
        "nn.MultiheadAttention(4, 2, add_zero_attn=True, **on)(x, x, x, x[..., 0].T > 0.5)[0]",
        "nn.functional.scaled_dot_product_attention(x, x, x, None, 0.5, True)",
        "nn.Transformer(4, 1, 1, 1, 4, **on)(x, x)",
        "nn.InstanceNorm1d(2, affine=True, track_running_stats=True, **on)(x)",
        "nn.utils.spectral_norm(nn.Linear(4, 2, **on))(x)",
        "nn.utils.weight_norm(nn.Linear(4, 2, **on))(x)",
        "nn.init.trunc_normal_(x)",
        "nn.init.orthogonal_(x)",
        "nn.init.dirac_(x)",
        "nn.init.sparse_(x[0], 0.5)",
        "m.distributions.Normal(x, 2).rsample((2,))",
        "m.distributions.Uniform(-1, x).sample()",
        "m.distributions.Bernoulli(x).sample()",
        "m.distributions.Categorical(x).sample((2,))",
        "m.distributions.kl_divergence(m.distributions.Normal(x, 1), m.distributions.Normal(0, x))",
        "autograd.functional.jacobian(m.sin, x[0, 0])",
        "autograd.functional.hessian(m.sum, x[0, 0])",
    ],
)
def test_what_is_made_on_the_way_is_beside_the_operands(code):
    def compute(device):
        return [
            eval(code, globals(), {"x": m.rand(3, 2, 4, device=device), "on": {"device": device}})
        ]

    same_on_both(compute)


def test_packed_sequences_keep_their_counts_on_the_host():
    def compute(device):
        sequences = [m.rand(n, 2, device=device) for n in (1, 3, 2)]
        packed = rnn.pack_sequence(sequences, enforce_sorted=False)
        output, state = nn.GRU(2, 2, device=device)(packed)
        padded, lengths = rnn.pad_packed_sequence(output)
        assert output.batch_sizes.is_cpu and lengths.is_cpu and lengths.tolist() == [1, 3, 2]
        assert [x.is_cuda for x in packed.cuda()] == [True, False, True, True]
        assert all(x.is_cpu for x in packed.cpu())
        return [padded, state, packed.sorted_indices]

    same_on_both(compute)


@pytest.mark.parametrize("make", [*OPTIMIZERS, lambda params: optim.LBFGS(params, max_iter=2)])
def test_saved_state_is_loaded_beside_its_parameter(make):
    def compute(device):
        model = nn.Linear(2, 2, device="cpu")
        train(model, first := make(model.parameters()))
        second = make(model.to(device).parameters())
        second.load_state_dict(first.state_dict())
        state = [x for x in second.state[model.weight].values() if m.is_tensor(x)]
        return [*state, *train(model, second)]

    same_on_both(compute)


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_state_follows_a_model_that_moves(make, earlier_steps):
    def compute(device):
        model = nn.Linear(2, 2, device="cpu")
        train(model, optimizer := make(model.parameters()), earlier_steps)
        return [*train(model.to(device), optimizer, 2), *optimizer.state[model.bias].values()]

    same_on_both(compute)


def test_one_optimizer_and_one_clip_serve_several_devices():
    params = [m.zeros(1, device=device, requires_grad=True) for device in ("cpu", "cuda")]
    optimizer = optim.SGD(params, 1)
    (3 * params[0] + 4 * params[1].cpu()).backward()
    assert nn.utils.clip_grad_norm_(params, 1).item() == 5
    optimizer.step()
    assert [p.item() for p in params] == pytest.approx([-0.6, -0.8])


def test_gradcheck_tells_right_from_wrong():
    x = m.rand(2, dtype=m.float64, device="cuda", requires_grad=True)
    assert autograd.gradcheck(m.sin, x) and autograd.gradgradcheck(m.sin, x)
    assert not autograd.gradcheck(lambda x: x * x.detach(), x, raise_exception=False)


def test_the_profiler_sees_kernels_and_transfers():
    with m.profiler.profile() as taken:
        m.ones(3).cuda().exp()
    assert {"transfer", "exp"} <= {row.key for row in taken.key_averages()}
