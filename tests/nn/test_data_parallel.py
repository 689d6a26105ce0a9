"""`nn.DataParallel` without a GPU."""

import minigrad as m
from minigrad import nn


def test_it_calls_its_module_and_prefixes_the_keys():
    layer, x = nn.Linear(2, 3), m.randn(4, 2)
    model = nn.DataParallel(layer, device_ids=[0, 1])
    assert (model.module, model.device_ids) == (layer, [])
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    for call in model, m.compile(model, fullgraph=True):
        m.testing.assert_close(call(input=x), layer(x))
