"""`nn.DataParallel`, and what else PyTorch's scripts wrap around a model on a GPU."""

import pytest

import minigrad as m
from minigrad import nn
from minigrad.utils.checkpoint import checkpoint


@pytest.mark.parametrize("device_ids", [[0], None])
def test_it_gives_the_result_of_one_device(device_ids):
    layer, x = nn.Linear(2, 3), m.randn(4, 2)
    expected, last = layer(x), m.cuda.device_count() - 1
    model = nn.DataParallel(layer, device_ids, output_device=last)
    result = (model if device_ids else model.cuda(0))(x)
    assert result.device == m.device("cuda", 0 if device_ids else last)
    m.testing.assert_close(result.cpu(), expected)
    result.sum().backward()
    assert layer.bias.grad.tolist() == [4] * 3


def test_a_checkpoint_repeats_its_draws_and_counts_a_batch_once():
    x, norm = m.ones(8, 2, device="cuda", requires_grad=True), nn.BatchNorm1d(2).cuda()
    y = checkpoint(lambda x: (norm(x), x * m.rand_like(x))[1], x)
    y.sum().backward()
    assert (x.grad.tolist(), norm.num_batches_tracked.item()) == (y.tolist(), 1)


def test_processes_cannot_share_its_memory():
    with pytest.raises(NotImplementedError, match="only tensors on the CPU"):
        nn.Linear(1, 1).cuda().share_memory()
