"""A view that a model keeps of a tensor that changes is refused, and other shared memory is not."""

import pytest
import torch

import shardfx
from tests.support.traces import custom

SPEC = "mesh dp=2\ninput x (dp, _)"


def reads_a_view(self, x):
    self.mean.add_(1)
    return self.a(x) * self.view


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("base", ["mean", "a.bias"])
def test_a_kept_view_of_a_changing_tensor_is_refused(base, registered):
    model, example = custom(reads_a_view)
    (model.register_buffer if registered else model.__setattr__)("view", model.state_dict()[base][:1])
    with pytest.raises(shardfx.CompileError, match=f"shares memory with {base}"):
        shardfx.plan(model, SPEC, example=example)


def test_separate_parts_of_one_storage_are_separate_tensors():
    model, example = custom(reads_a_view)
    model.mean, model.view = torch.randn(2, 6)
    assert shardfx.verify(model, SPEC, example=example).ok
