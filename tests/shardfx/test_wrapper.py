"""What a script that was written for DDP asks of the wrapper."""

import copy
import pickle
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn

import shardfx
from tests.support import ranks
from tests.support.habits import FSDP, X, Y, mse, network, plain, values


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


def rank_loss(model, rank=None):
    return mse(model, values(4, 6, seed=torch.distributed.get_rank() if rank is None else rank), Y)


def ddp_gradients(model):
    return list(torch.autograd.grad((rank_loss(model, 0) + rank_loss(model, 1)) / 2, model.parameters()))


def ported(model, spec=FSDP):
    return shardfx.compile(model, spec, local_inputs=True, autograd=True, timeout=60)


def copying_and_pickling():
    sharded = ported(network(), "mesh dp=*\ninput ** (dp, ...)")
    for duplicate in (copy.deepcopy(sharded), pickle.loads(pickle.dumps(sharded))):
        assert not duplicate.eval().module.training and sharded.training
        rank_loss(duplicate).backward()
        gradients = [parameter.grad for parameter in duplicate.module.parameters()]
        torch.testing.assert_close(plain(gradients), ddp_gradients(network()))
    assert all(parameter.grad is None for parameter in sharded.parameters())


def test_a_copied_or_unpickled_wrapper_has_its_own_module_and_averages_its_gradients():
    ranks.run(2, copying_and_pickling)


def with_torch_compile(place, backend):
    """Return whether the step's compute was handed to the pass that calls Inductor."""
    model = network()
    if place == "before":
        model = torch.compile(model, backend=backend)
    elif place == "in place":
        model.compile(backend=backend)
    elif place == "one block":
        model[0] = torch.compile(model[0], backend=backend, fullgraph=True)
    with mock.patch("shardfx.passes.driver.fuse", return_value=None) as fuse:
        sharded = shardfx.compile(model, FSDP + "\nparam 2.bias (_)", autograd=True, example=(X,))
        mse(torch.compile(sharded, backend=backend) if place == "after" else sharded, X, Y).backward()
    mse(reference := network(), X, Y).backward()
    torch.testing.assert_close(*(plain([p.grad for p in each.parameters()]) for each in (sharded, reference)))
    return fuse.called


@pytest.mark.parametrize("place", ["before", "in place", "one block", "after"])
def test_torch_compile_selects_inductor_unless_it_names_another_backend(place):
    assert ranks.run(1, with_torch_compile, place, "inductor") == [True]
    assert ranks.run(1, with_torch_compile, place, "eager") == [False]


def stepping_in_backward():
    model, reference, logged = network(), network(), []
    logger = model[0].weight.register_hook(lambda gradient: logged.append(plain(gradient)))
    sharded = ported(model)
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in sharded.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in sharded.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for _ in range(2):
        rank_loss(sharded).backward()
        gradients = ddp_gradients(reference)
        for parameter, gradient in zip(reference.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
        torch.testing.assert_close(logged.pop(), gradients[0])
        torch.testing.assert_close(sharded.full_state_dict(), dict(reference.state_dict()))
    logger.remove()
    rank_loss(sharded).backward()
    assert not logged


def test_hooks_on_parameters_log_the_averaged_gradient_and_step_in_backward():
    ranks.run(2, stepping_in_backward)


def hooks_that_would_change_the_numbers():
    sharded = ported(network(), "mesh dp=*\ninput ** (dp, ...)")
    for clip in (lambda gradient: gradient.clamp(-0.1, 0.1), lambda gradient: gradient.clamp_(-0.1, 0.1)):
        with (
            sharded.module[0].bias.register_hook(clip),
            pytest.raises(shardfx.RunError, match=r"0\.bias.*changed"),
        ):
            rank_loss(sharded).backward()
    sharded.module[0].bias.register_post_accumulate_grad_hook(lambda bias: torch.optim.SGD([bias]).step())
    with sharded.no_sync(), pytest.raises(shardfx.RunError, match="under no_sync"):
        rank_loss(sharded).backward()


def test_a_hook_that_needs_another_gradient_than_it_gets_is_refused():
    ranks.run(2, hooks_that_would_change_the_numbers)
