"""Between steps, parameters and gradients give what whole tensors give."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardfx
from shardfx.runtime.model.tensor import as_dtensor
from tests.support import habits, ranks
from tests.support.habits import DDP, FSDP, PIPELINE, X, Y, compiled, mse, network, values

SPECS = [
    pytest.param(2, DDP, id="ddp"),
    pytest.param(2, FSDP, id="fsdp"),
    pytest.param(2, PIPELINE, id="pipeline"),
    pytest.param(4, habits.FSDP_TP, id="fsdp-tp"),
    pytest.param(4, habits.PIPELINE_FSDP, id="pipeline-fsdp", marks=pytest.mark.slow),
]


@torch.no_grad()
def writing_through_views(model, backward):
    w, v = model[0].weight, model[2].weight
    w[2:7].mul_(0.5)
    w.view(3, 3, 6)[1, :, ::2] += 1
    w.data[8] = w.data[0]
    w.T[1] = values(9)
    v[:, -1].zero_()
    v.diagonal().fill_(2)
    for number, part in enumerate(v.chunk(3, dim=1)):
        part.add_(number)
    model[4].bias[0] = 7


@torch.no_grad()
def writing_by_index_and_mask(model, backward):
    w = model[0].weight
    w[w.abs() < 0.1] = 0
    w[torch.tensor([0, 8]), 1] = torch.tensor([1.0, 2.0])
    w.index_fill_(1, torch.tensor([3]), -1)
    model[2].weight.masked_fill_(values(5, 9) > 0, 0.25)
    model[2].weight.mul_(values(9))


@torch.no_grad()
def a_view_sees_later_writes(model, backward):
    row = model[0].weight[7]
    model[0].weight.mul_(3)
    return row, row.tolist(), torch.tensor(model[2].weight.detach().numpy())


@torch.no_grad()
def renormalizing(model, backward):
    w = model[0].weight
    w.div_(w.norm(dim=0, keepdim=True))
    w.data.renorm_(2, 0, 0.3)
    w.sub_(w.mean()).tril_()
    torch.clamp(model[2].weight, -0.1, 0.1, out=model[2].weight)
    torch.mm(w.T[:5], values(9, 9), out=model[2].weight)


def initializing(model, backward):
    model[0].reset_parameters()
    nn.init.orthogonal_(model[2].weight)
    nn.init.trunc_normal_(model[2].bias, std=0.5)
    nn.init.eye_(model[4].weight)
    nn.init.xavier_normal_(model[0].weight[:4])
    model[0].bias.data.add_(torch.randn_like(model[0].bias))
    return torch.rand(2)


def assigning_data(model, backward):
    w = model[0].weight
    backup = w.data
    w.data = values(9, 6)
    swapped = w.detach().clone()
    w.data = backup
    w.data *= 2
    model[2].weight.data = values(9, 5).T
    model[2].bias.data.copy_(values(5))
    backward()
    w.grad.data = w.grad.data.sign()
    model[2].bias.grad = values(5)
    return swapped


def gathering_with_torch_s_tools(model, backward):
    options = StateDictOptions(full_state_dict=True)
    state = {name: it + 1 for name, it in get_model_state_dict(model, options=options).items()}
    set_model_state_dict(model, dict(state), options=options)
    return state


def flattening(model, backward):
    vector_to_parameters(parameters_to_vector(model.parameters()).detach().flip(0), model.parameters())


def loading_full_tensors(model, backward):
    model.load_state_dict({name: it + 1 for name, it in network().state_dict().items()})


def reducing(model, backward):
    backward()
    found = []
    for p in model.parameters():
        g = p.grad
        found += [g.sum(), g.mean(), g.max(), g.min(), g.norm(), g.norm(1), g.norm(torch.inf), g.norm(0)]
        found += [g.var(correction=0), g.argmax(), g.sum(0), g.median(), (g > 0).sum(), (g > 0).any()]
        found += [(g > -9).all(), g.bfloat16().norm(), (p * g).sum().item(), float(f"{g.abs().max():.3f}")]
        found += [torch.equal(g, g.clone()), torch.allclose(g, p), g.flatten().topk(1).values]
        found += [torch.tensor([g.norm(), g.view(-1)[0]]), torch.tensor([(g > 0).sum()])]
    return found, sum(p.grad.norm() ** 2 for p in model.parameters()).sqrt().item()


def clipping(model, backward):
    backward()
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=it) for it in (None, False)]
    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf", error_if_nonfinite=True))
    nn.utils.clip_grad_value_(model.parameters(), 0.005)
    return norms, [it.item() for it in norms]


def skipping_a_bad_step(model, backward):
    backward()
    model[4].weight.grad[0, 4] = torch.nan
    return any(p.grad.isnan().any() for p in model.parameters()), model[4].weight.grad.max()


def scaling(model, backward):
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=4.0), []
    for fused, overflow in [(False, True), (True, True), (False, False), (True, False)]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
        optimizer.zero_grad()
        scaler.scale(torch.ones(()))
        backward()
        if overflow:
            model[0].weight.grad[8, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def averaging(model, backward):
    averages = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)), AveragedModel(model)]
    averages.append(AveragedModel(network(), multi_avg_fn=get_ema_multi_avg_fn(0.5)))
    for _ in range(2):
        for average in averages:
            average.update_parameters(model)
        model[0].weight.data.mul_(2)
    with torch.inference_mode():
        return [average(X) for average in averages]


def copying(model, backward):
    twin = copy.deepcopy(model)
    model[0].weight.data.zero_()
    model.to("cpu").float()
    return twin(X), isinstance(twin[0].bias, nn.Parameter)


def eager_backward(model, backward):
    sum(p.square().sum() for p in model[0].parameters()).backward()
    mse(model, X, Y).backward()
    backward()
    (model[2].weight[1:].norm() + model[4].weight.sum()).backward()


HABITS = [
    writing_through_views,
    writing_by_index_and_mask,
    a_view_sees_later_writes,
    renormalizing,
    initializing,
    assigning_data,
    gathering_with_torch_s_tools,
    flattening,
    loading_full_tensors,
    reducing,
    clipping,
    skipping_a_bad_step,
    scaling,
    averaging,
    copying,
    eager_backward,
]


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "spec"), SPECS)
def test_habits_give_one_process_s_numbers(world_size, spec):
    ranks.run(world_size, habits.check, spec, HABITS)


def seeded_by_rank(spec):
    model, sharded = compiled(spec)
    torch.manual_seed(5 + dist.get_rank())
    model[2].reset_parameters()
    with pytest.raises(shardfx.RunError, match=r"would write different values to 2\.bias"):
        model[2].bias.data.copy_(torch.randn(5))
    return sharded.full_state_dict(), model[2].weight.detach().full_tensor()


@pytest.mark.parametrize("spec", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_rank_0_s_draws_count_and_plain_tensors_that_differ_are_refused(spec):
    reference = network()
    torch.manual_seed(5)
    reference[2].reset_parameters()
    for state, weight in ranks.run(2, seeded_by_rank, spec):
        torch.testing.assert_close((state, weight), (dict(reference.state_dict()), reference[2].weight))


def backward_on_own_rows():
    model, sharded = compiled(FSDP)
    mse(model, X.chunk(2)[dist.get_rank()], Y.chunk(2)[dist.get_rank()]).backward()
    return sharded.full_grads()


def test_eager_gradients_are_averaged_over_the_ranks_as_under_ddp():
    mse(reference := network(), X, Y).backward()
    expected = {name: it.grad for name, it in reference.named_parameters()}
    torch.testing.assert_close(ranks.run(2, backward_on_own_rows), [expected] * 2)


def refusals():
    model, sharded = compiled(FSDP)
    w, before = model[0].weight, sharded.full_state_dict()
    for habit, advice in [
        (functools.partial(setattr, w, "data", torch.zeros(11, 6)), r"unsharded\(write_back=True\)"),
        (functools.partial(setattr, w, "data", w.data.half()), "Convert the model before"),
        (w.t_, "would change the shape"),
        (lambda: w.data.resize_(2, 2), "would change the shape"),
        (lambda: dist.all_reduce(w.data), "remove the call"),
        (w.storage, "save_safetensors"),
    ]:
        with pytest.raises(shardfx.RunError, match=advice), torch.no_grad():
            habit()
    with pytest.raises(ValueError, match="read-only"):
        w.detach().numpy()[0] = 0
    torch.testing.assert_close(sharded.full_state_dict(), before)


def test_what_would_be_lost_is_refused():
    ranks.run(2, refusals)


def anchored(spec):
    def loss(model, x, y):
        return mse(model, x, y) + sum((model[0].weight - it).square().sum() for it in anchors)

    anchors = []
    model, sharded = compiled(spec, loss=loss)
    anchors.append(model[0].weight.detach() + 1)
    if spec == PIPELINE:
        with pytest.raises(shardfx.CompileError, match="only one stage"):
            sharded.forward_backward(X, Y)
        anchors[0] = anchors[0].full_tensor()
    return sharded.forward_backward(X, Y)


@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_a_loss_may_read_a_copy_of_a_parameter_unless_one_stage_holds_it(spec):
    torch.testing.assert_close(ranks.run(2, anchored, spec), [mse(network(), X, Y) + 9 * 6] * 2)


def filling_a_meta_model():
    model, sharded = compiled(FSDP, network().to("meta"))
    for parameter, source in zip(model.parameters(), network().parameters(), strict=True):
        parameter.data.copy_(source)
    return sharded.evaluate(X, Y)


def test_a_model_on_meta_can_be_filled_through_data():
    torch.testing.assert_close(ranks.run(2, filling_a_meta_model)[1], mse(network(), X, Y))


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def saving_on_every_rank(spec, folder):
    _, sharded = compiled(spec)
    torch.save(sharded.state_dict(), path := folder / f"{dist.get_rank()}.pt")
    full = torch.load(path, weights_only=True)
    assert {type(tensor) for tensor in full.values()} == {torch.Tensor}
    torch.testing.assert_close(full, network().state_dict())
    # Earlier versions saved each rank's shards, as DTensors.
    own = saved({name: as_dtensor(tensor) for name, tensor in sharded.state_dict().items()})
    dist.all_gather_object(files := [None, None], own)
    sharded.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in full.items()})
    sharded.load_state_dict(torch.load(io.BytesIO(own)))
    with pytest.raises(shardfx.RunError, match="a shard that another rank saved"):
        sharded.load_state_dict(torch.load(io.BytesIO(files[0])))
    torch.testing.assert_close(sharded.full_state_dict(), dict(full))


@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_torch_save_writes_full_tensors_and_files_of_shards_still_load(spec, tmp_path):
    ranks.run(2, saving_on_every_rank, spec, tmp_path)


def reading_alone():
    import safetensors.torch

    model, sharded = compiled(DDP)
    sharded.forward_backward(X, Y)
    if dist.get_rank() == 0:
        state = sharded.state_dict()
        files = torch.load(io.BytesIO(saved(state))), safetensors.torch.load(safetensors.torch.save(state))
        return (*files, model(X).detach(), model[0].weight.grad.norm().item())


def test_one_rank_alone_may_read_what_is_replicated():
    mse(reference := network(), X, Y).backward()
    state = dict(reference.state_dict())
    expected = state, state, reference(X), reference[0].weight.grad.norm().item()
    torch.testing.assert_close(ranks.run(2, reading_alone)[0], expected, rtol=1e-5, atol=1e-6)


def saving_in_the_background(spec, folder):
    model, sharded = compiled(spec)
    partial_axes = dcp.async_save(sharded.state_dict(), checkpoint_id=folder)
    model[0].weight.data.zero_()
    partial_axes.result()
    dcp.load(sharded.state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(sharded.full_state_dict(), dict(network().state_dict()))


@pytest.mark.parametrize("spec", [DDP, FSDP, PIPELINE], ids=["ddp", "fsdp", "pipeline"])
def test_torch_s_asynchronous_checkpoints_keep_the_values_at_the_call(spec, tmp_path):
    ranks.run(2, saving_in_the_background, spec, tmp_path)
