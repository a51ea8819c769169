"""The calls of a `ShardedModel`, and what `compile` does to a model."""

import copy
import enum
import io
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import FlopCounterMode

import shardfx
from tests.support import parity, ranks
from tests.support.models import build

DP = "mesh dp=*\ninput ** (dp, ...)\n"
FSDP = DP + "fsdp dp"
FSDP_TP = "mesh dp=2 tp=2\ninput ** (dp, ...)\nfsdp dp\nparam **.up.* (tp, ...)\nparam **.down.weight (_, tp)"
PIPELINE = "mesh pp=2\nmicrobatches 2\npipeline pp"
SPECS = [pytest.param(4, FSDP_TP, id="fsdp-tp"), pytest.param(2, PIPELINE, id="pipeline")]


def mlp(spec, *, sizes=(), **options):
    """A sharded model, an unsharded copy and a batch."""
    model, example, _ = build("mlp", **{"depth": 1, **dict(sizes)})
    reference = copy.deepcopy(model)
    return shardfx.compile(model, spec, example=example, **options), reference, example


def geometry():
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3).requires_grad_(False))
    model[0].weight = nn.Parameter(model[0].weight.detach().t().contiguous().t())
    model[0].bias.no_decay = True
    before = {name: (p.detach().clone(), p.stride(), p.requires_grad) for name, p in model.named_parameters()}
    spec = "mesh dp=2 tp=2\ninput x (dp, _)\nfsdp dp\nparam 0.* (tp, ...)\nparam 1.weight (_, tp)"
    sharded = shardfx.compile(model, spec, loss=lambda model, x: model(x).square().mean())
    sharded.forward_backward(torch.ones(3, 5))
    assert list(dict(sharded.named_parameters())) == list(before)
    assert all(ours is theirs for ours, theirs in zip(sharded.parameters(), model.parameters(), strict=True))
    assert model[0].bias.no_decay
    for name, parameter in sharded.named_parameters():
        whole, stride, requires_grad = before[name]
        assert isinstance(parameter, DTensor) and isinstance(parameter, nn.Parameter)
        assert (parameter.shape, parameter.stride(), parameter.requires_grad) == (
            whole.shape,
            stride,
            requires_grad,
        )
        assert torch.equal(parameter.full_tensor(), whole)
        if requires_grad:
            assert (parameter.grad.shape, parameter.grad.stride()) == (whole.shape, stride)
            assert parameter.grad.to_local().stride() == parameter.to_local().stride()
    return tuple(model[0].weight.to_local().shape)


def test_parameters_keep_their_names_shape_and_stride_under_uneven_2d_sharding():
    assert ranks.run(4, geometry) == [(4, 3), (3, 3), (4, 2), (3, 2)]


def accumulate(spec):
    sharded, reference, example = mlp(spec)
    other = {name: tensor.flip(0).roll(1, 1) for name, tensor in example.items()}
    sharded.forward_backward(**example)
    kept = [(p.grad, p.grad.to_local().clone()) for p in sharded.parameters() if p.grad is not None]
    sharded.zero_grad()
    for batch in (example, other):
        sharded.forward_backward(**batch)
        reference(**batch).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(reference))
    assert all(torch.equal(grad.to_local(), values) for grad, values in kept)
    for norm_type, max_norm in [(2.0, 1e3), (2.0, 0.5), (1.0, 0.5), (float("inf"), 1e-3)]:
        expected = nn.utils.clip_grad_norm_(reference.parameters(), max_norm, norm_type)
        parity.assert_close(sharded.clip_grad_norm_(max_norm, norm_type), expected)
        parity.assert_close(sharded.full_grads(), parity.gradients(reference))
    return (
        list(sharded.full_state_dict(rank=1)),
        list(sharded.full_grads(rank=1)),
        list(reference.state_dict()),
    )


@pytest.mark.parametrize(("world_size", "spec"), SPECS)
def test_gradients_add_up_and_are_clipped_by_the_norm_over_all_ranks(world_size, spec):
    for rank, (state, grads, names) in enumerate(ranks.run(world_size, accumulate, spec)):
        assert state == grads == (names if rank == 1 else [])


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return {"out": self.layers(x)}


def with_aux(model, x):
    out = model(x)["out"]
    return out.square().mean(), {"largest": out.amax(0)}


def pure_and_forward_calls():
    model, x = Normed(), torch.randn(5, 4)
    reference = copy.deepcopy(model)
    sharded = shardfx.compile(model, FSDP, loss=with_aux)
    before = sharded.full_state_dict()
    value, grads = sharded.value_and_grad({name: p * 2 for name, p in sharded.named_parameters()}, x)
    torch.testing.assert_close(sharded.full_state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in sharded.parameters())
    doubled = copy.deepcopy(reference)
    for parameter in doubled.parameters():
        parameter.data *= 2
    expected = with_aux(doubled, x)
    expected[0].backward()
    parity.assert_close(value, expected)
    grads = {name: grad if grad is None else grad.full_tensor() for name, grad in grads.items()}
    parity.assert_close(grads, parity.gradients(doubled))
    parity.assert_close(sharded.value_and_grad(dict(doubled.named_parameters()), x)[0], expected)
    with pytest.raises(shardfx.RunError, match=r"lacks layers\.0\.bias"):
        sharded.value_and_grad({}, x)
    for training in (False, True, False):
        assert sharded.train(training).training == reference.train(training).training
        parity.assert_close(sharded.evaluate(x), with_aux(reference, x))
        output = sharded(x)
        parity.assert_close(output, reference(x))
        assert not output["out"].requires_grad
        parity.assert_close(sharded.full_state_dict(), dict(reference.state_dict()))


def test_value_and_grad_changes_nothing_and_other_calls_follow_the_mode():
    ranks.run(2, pure_and_forward_calls)


def dropout_losses(spec, **options):
    torch.manual_seed(5 + dist.get_rank())
    sharded, _, example = mlp(spec, sizes={"dropout": 0.5}, **options)
    pure = sharded.value_and_grad(dict(sharded.named_parameters()), **example)[0]
    return torch.stack([pure, *(sharded.forward_backward(**example) for _ in range(2))])


def test_random_ops_follow_rank_0_s_generator_or_a_seed_whose_counter_the_pure_call_leaves():
    for options in ({}, {"seed": 5}):
        (alone,) = ranks.run(1, dropout_losses, DP, **options)
        assert alone[1] != alone[2] and (alone[0] == alone[1]) == bool(options)
        parity.assert_close(ranks.run(2, dropout_losses, FSDP, **options), [alone, alone])
    assert ranks.run(1, dropout_losses, DP, seed=6)[0][0] != alone[0]


def recompile():
    sharded, reference, example = mlp(FSDP)
    plans = [sharded.plan]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows, length in [(5, 7), (3, 7), (5, 7), (1, 4), (3, 7), (5, 3)]:
            batch = {name: tensor[:rows, :length] for name, tensor in example.items()}
            parity.assert_close(sharded.forward_backward(**batch), reference(**batch))
            plans.append(sharded.plan)
    sharded.zero_grad()
    sharded.head.requires_grad_(False)
    sharded.forward_backward(**example)
    assert sharded.head.weight.grad is None and sharded.embed.weight.grad is not None
    return len(set(map(id, plans))), [str(w.message) for w in caught if w.category is shardfx.ShardfxWarning]


@pytest.mark.slow
def test_a_few_new_shapes_compile_once_each_without_a_warning():
    assert ranks.run(2, recompile)[0] == (4, [])


def wrong_habits():
    model, example, _ = build("mlp")
    sharded = shardfx.compile(model, PIPELINE, example=example)
    loss = sharded.forward_backward(**example)
    assert type(loss) is torch.Tensor
    for habit, advice in [
        (loss.backward, "forward_backward"),
        (sharded(**example).backward, "forward_backward"),
        (lambda: sharded.join([]), "local_inputs=True"),
        (lambda: sharded.full_state_dict(rank=2), "no rank 2"),
        (lambda: shardfx.compile(model, DP), "only once"),
    ]:
        with pytest.raises(shardfx.ShardfxError, match=advice):
            habit()
    torch.save(loss, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == loss == sharded.forward_backward(**example)


def test_habits_that_would_train_wrongly_raise_and_give_the_right_call():
    ranks.run(2, wrong_habits)


def annealed():
    model, example, _ = build("mlp")
    sharded = shardfx.compile(model, DP, loss=lambda model, **batch: model(**batch) * beta)
    losses = []
    for beta in (1.0, 0.5):  # noqa: B007
        losses.append(sharded.forward_backward(**example))
    return losses


def test_a_variable_that_the_loss_reads_may_change_between_steps():
    for whole, half in ranks.run(2, annealed):
        assert half == whole / 2


def communicating():
    def loss(model, **batch):
        torch.distributed.all_reduce(value := model(**batch).detach())
        return value

    model, example, _ = build("mlp")
    with pytest.raises(shardfx.CompileError, match="communicates between ranks itself"):
        shardfx.compile(model, DP, loss=loss, example=example)


def test_a_loss_that_communicates_is_refused():
    ranks.run(2, communicating)


def changed_after_compile():
    changes = {
        "has a tensor hook": lambda model: model.head.weight.register_hook(lambda grad: grad),
        "was replaced": lambda model: setattr(model.head, "bias", nn.Parameter(torch.zeros(53))),
        "was added": lambda model: setattr(model.head, "extra", nn.Linear(2, 2)),
        "Convert the model before": lambda model: model.double(),
    }
    for message, change in changes.items():
        sharded, _, example = mlp(DP)
        change(sharded)
        with pytest.raises(shardfx.ShardfxError, match=message):
            sharded.forward_backward(**example)


def test_changes_to_the_parameters_that_the_step_would_miss_are_refused():
    ranks.run(1, changed_after_compile)


def wrong_arguments(folder):
    model = nn.Linear(2, 2)
    sharded = shardfx.compile(model, FSDP, timeout=1e30)
    torch.save(nn.Linear(2, 2, device="meta").state_dict(), folder / "meta.bin")
    torch.save({0: torch.ones(2)}, folder / "numbered.bin")
    (cyclic := []).append({"again": cyclic})
    for message, call in {
        "takes only numbers": lambda: sharded.clip_grad_norm_(model.parameters(), 1.0),
        "There is no rank 0.0": lambda: sharded.full_state_dict(rank=0.0),
        "takes a dict, not a str": lambda: sharded.load_state_dict("model.pt"),
        "named_parameters.*not a list": lambda: sharded.value_and_grad(list(model.parameters())),
        "rename must be a function": lambda: shardfx.load_safetensors(folder, sharded, rename={}),
        "no values for weight": lambda: shardfx.load_safetensors(folder / "meta.bin", sharded),
        "not a state dict": lambda: shardfx.load_safetensors(folder / "numbered.bin", sharded),
        "is reserved": lambda: shardfx.save(folder, sharded, extra={"__shardfx__": "numpy"}),
        "extra contains itself": lambda: shardfx.save(folder, sharded, extra=cyclic),
        "x00', which no file name": lambda: shardfx.save_safetensors(folder / "a\0b", sharded),
        "ud800', which no file name": lambda: shardfx.save(folder / "a\ud800", sharded),
        "must fit in 64 bits": lambda: sharded.init_weights(nn.Linear.reset_parameters, seed=2**64),
    }.items():
        with pytest.raises(shardfx.RunError, match=message):
            call()
    folder /= "not UTF-8 \udcff"
    shardfx.save_safetensors(folder / "exported", sharded)
    shardfx.load_safetensors(folder / "exported", sharded)
    folder /= "saved"
    shardfx.save(folder, sharded, extra=enum.StrEnum("Phase", ["warmup"]).warmup)
    assert repr(shardfx.load(folder, sharded)) == "'warmup'"


def test_wrong_arguments_are_named_and_leave_the_job_usable(tmp_path):
    ranks.run(1, wrong_arguments, tmp_path)


def branching(model, x):
    return model(x)["out"].sum() if x.sum() > 0 else x.sum()


def failed_compiles():
    torch.manual_seed(dist.get_rank())
    model, x = Normed(), torch.ones(4, 4)
    model.layers[1].running_mean += dist.get_rank()
    tensors, values = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters())
    for message, spec, options in [
        ("no parameter matches", FSDP + "\nparam nothing (dp)", {}),
        ("test_sharded.py", FSDP, {"loss": branching}),
        ("no backend 'fast'", FSDP, {"backend": "fast"}),
        ("example must be a tuple", FSDP, {"example": x}),
        ("is not a device", FSDP, {"device": "gpu"}),
        ("timeout must be", FSDP, {"timeout": 0}),
        ("example", PIPELINE, {"example": None}),
    ]:
        with pytest.raises(shardfx.ShardfxError, match=message):
            shardfx.compile(model, spec, **{"loss": with_aux, "example": (x,), **options})
        assert all(tensor is tensors[name] for name, tensor in model.state_dict(keep_vars=True).items())
        torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
        optimizer.step()
    return shardfx.compile(model, FSDP, loss=with_aux).forward_backward(x)[0]


def test_a_failed_compile_leaves_the_model_as_it_was():
    first, second = ranks.run(2, failed_compiles)
    assert first == second


def unshardable():
    aliased = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    aliased[1].weight.data = aliased[0].weight.data
    for model, message in [
        (aliased, "share memory"),
        (nn.LazyLinear(2), "no shape"),
    ]:
        with pytest.raises(shardfx.CompileError, match=message):
            shardfx.compile(model, DP)


def meta_constant():
    scale = torch.ones(2, device="meta")
    sharded = shardfx.compile(nn.Linear(2, 2), DP, loss=lambda model, x: (model(x) * scale).sum())
    with pytest.raises(shardfx.CompileError, match="on the meta device"):
        sharded.forward_backward(torch.ones(2, 2))


def test_a_meta_tensor_that_nothing_can_fill_is_refused():
    ranks.run(1, meta_constant)


def test_a_model_that_would_lose_something_by_sharding_is_refused():
    ranks.run(1, unshardable)


def from_meta(spec):
    reference, example, _ = build("mlp")
    sharded = shardfx.compile(copy.deepcopy(reference).to("meta"), spec, example=example)
    state = reference.state_dict()
    sharded.load_state_dict({name: state[name] for name in state if name != "head.bias"}, strict=False)
    for call in (sharded.full_state_dict, lambda: sharded.forward_backward(**example)):
        with pytest.raises(shardfx.RunError, match=r"no values yet: head\.bias\."):
            call()
    sharded.load_state_dict(state)
    sharded.load_state_dict(sharded.state_dict())
    parity.assert_close(sharded.forward_backward(**example), reference(**example))
    # Only rank 0 needs the values.
    model = copy.deepcopy(reference).to("meta" if dist.get_rank() else "cpu")
    parity.assert_close(shardfx.compile(model, spec, example=example).full_state_dict(), dict(state))


@pytest.mark.parametrize(("world_size", "spec"), SPECS)
def test_a_model_on_meta_runs_only_once_it_is_filled(world_size, spec):
    ranks.run(world_size, from_meta, spec)


SCRIPT = """
import sys
import shardfx

shardfx.parse("mesh dp=1")
assert "torch" not in sys.modules
assert all(getattr(shardfx, name) for name in shardfx.__all__)
import torch

sharded = shardfx.compile(torch.nn.Linear(2, 1), "mesh dp=*\\nfsdp dp", loss=lambda model, x: model(x).sum())
sharded.forward_backward(torch.ones(3, 2))
print(sharded.full_grads()["bias"].item())
"""


def test_plain_python_runs_one_rank_and_imports_torch_only_when_needed():
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "3.0\n", "")


def counted_steps():
    model, example, _ = build("mlp")
    with FlopCounterMode(display=False) as alone:
        model(**example).backward()
    sharded, counts = shardfx.compile(model, "mesh dp=2\ninput ** (dp, ...)\nfsdp dp"), []
    for _ in range(3):  # the first compiles, and the second is audited
        with FlopCounterMode(display=False) as counter:
            sharded.forward_backward(**example)
        counts.append(counter.get_total_flops())
    return alone.get_total_flops(), counts


def test_a_flop_counter_sees_this_ranks_step_and_not_the_trace():
    (total, first), (_, second) = ranks.run(2, counted_steps)
    assert [one + other for one, other in zip(first, second, strict=True)] == [total] * 3
