"""What a script that was written for DDP asks of the wrapper."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import shardfx


class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale


def test_attributes_are_read_from_the_model_and_written_to_it():
    model, x = Scaled(3, 2), torch.ones(1, 3)
    sharded = shardfx.compile(model, "mesh dp=1")
    assert sharded.module is model
    assert (sharded.in_features, sharded.weight) == (3, model.weight)
    with pytest.raises(AttributeError, match="nonesuch"):
        sharded.nonesuch  # noqa: B018
    with sharded.no_sync():
        before = sharded(x)
    sharded.scale = 2.0
    torch.testing.assert_close(sharded(x), 2 * before)


@pytest.mark.parametrize("autograd", [False, True])
def test_a_child_named_module_is_hidden_only_from_a_loop_written_for_ddp(autograd):
    model = nn.Sequential(OrderedDict(module=nn.Linear(3, 2)))
    sharded = shardfx.compile(model, "mesh dp=1", autograd=autograd)
    assert sharded.module is (model if autograd else model.module)
