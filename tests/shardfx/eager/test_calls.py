"""Eager modules on real ranks: what is compiled, what is sent and kept, and what is refused."""

import contextlib
import copy
import random
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardfx
from shardfx.eager.transfers import Transfers
from shardfx.frontend import Compiler
from shardfx.runtime.cluster.world import World
from tests.support import kernels, parity, ranks

DP = "mesh dp=*\ninput ** (dp, ...)"
FSDP = f"{DP}\nfsdp dp"
TP = "mesh tp=2\nparam layers.*.up.weight (tp, _)\nparam layers.*.down.weight (_, tp)"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, h):
        return h + self.down(self.up(h).tanh())


def read(model, h):
    return h / (1 + h.detach().abs().max().item())


class Net(nn.Module):
    def __init__(self, body=read, layer=Layer):
        super().__init__()
        torch.manual_seed(0)
        self.mix = nn.Parameter(torch.randn(4, 4))
        self.tower, self.layers = Layer(), nn.ModuleList(layer() for _ in range(3))
        self.body = body

    def forward(self, x, images=None):
        h = self.body(self, x @ self.mix)
        if images is not None:
            h = h + self.tower(images).mean(0)
        for layer in self.layers:
            h = layer(h)
        return h.square().mean()


def own(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + 100 * dist.get_rank()))


def ported(model, spec=FSDP, **options):
    warnings.simplefilter("ignore", shardfx.ShardfxWarning)
    return shardfx.compile(model, spec, per_rank=True, timeout=20, **{"autograd": True} | options)


def assert_like_ddp(make, scenario, spec=FSDP):
    """`scenario(model)` runs backward, and may return more to compare."""
    theirs, ours = DistributedDataParallel(make(), find_unused_parameters=True), ported(make(), spec)
    expected = [scenario(theirs), parity.gradients(theirs.module), dict(theirs.module.named_buffers())]
    parity.assert_close([scenario(ours), ours.full_grads(), dict(ours.named_buffers())], expected)
    return ours


def collectives(log):
    sent = (each.exchange.collective for each in log)
    return [
        (each.kind, list(dict.fromkeys(name.removeprefix("layers.").split(".")[0] for name in each.params)))
        for each in sent
    ]


def warned_and_shared():
    sharded = ported(Net())
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(Compiler, "program", autospec=True, side_effect=Compiler.program) as program,
    ):
        for rows in (5, 5, 7, 9):
            sharded(own(rows, 4)).backward()
    (message,) = [str(warning.message) for warning in caught]
    # For each row, the top module has 16 multiplications and each layer 48.
    assert "10.0% of the forward pass's FLOPs" in message and ".max().item()" in message
    assert program.call_count == 2, "one for the first size and one for all others, for all three layers"
    assert sharded.plan.flops() > 0
    with pytest.raises(shardfx.CompileError, match="reads the value of a tensor"):
        ported(Net(), strict=True)(own(5, 4))
    with pytest.raises(shardfx.SpecError, match="needs the per-rank view"):
        shardfx.compile(Net(), f"{FSDP}\neager tower")


def test_one_warning_names_the_line_and_equal_layers_share_a_program():
    ranks.run(2, warned_and_shared)


class CheckpointedNorm(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, h):
        return super().forward(checkpoint(self.norm, h, use_reentrant=False))


def checkpointing_batch_norm():
    def make():
        return Net(lambda model, h: h, CheckpointedNorm)

    ours = assert_like_ddp(make, lambda model: [model(own(5, 4, seed=seed)).backward() for seed in (0, 1)])
    assert ours.layers[0].norm.num_batches_tracked == 4


def test_batch_norm_under_checkpointing_updates_its_statistics_twice_as_under_ddp():
    ranks.run(2, checkpointing_batch_norm)


def sent_and_kept(spec):
    sharded, images, alive, most = ported(Net(), spec), own(2, 4) if dist.get_rank() else None, [], []
    gather = Transfers.gather

    def watched(transfers, stored):
        wait = gather(transfers, stored).wait
        return types.SimpleNamespace(wait=lambda: remember(wait()))

    def remember(weights):
        alive.append(weakref.ref(next(iter(weights.values())).untyped_storage()))
        most.append(sum(reference() is not None for reference in alive))
        return weights

    for _ in range(2):
        with sharded._world.recording() as log:
            sharded(own(5, 4), images).backward()
    events = []
    for number, layer in enumerate(sharded.layers):
        layer.register_forward_hook(lambda *_, number=number: events.append((number, len(again))))
    with sharded._world.recording() as again, mock.patch.object(Transfers, "gather", watched):
        loss = sharded(own(5, 4), images)
        assert not any(reference() for reference in alive)
        loss.backward()
    assert max(most) <= 2
    return collectives(log), events


@pytest.mark.parametrize("spec", [FSDP, f"{FSDP}\neager **"])
def test_each_weight_is_gathered_once_a_pass_ahead_of_its_use_and_then_freed(spec):
    (sent, _), (sent_with_images, events) = ranks.run(2, sent_and_kept, spec)
    gathers = [unit for kind, (unit, *_) in sent if kind == "all_gather"]
    reduced = [unit for kind, units in sent if kind == "reduce_scatter" for unit in units]
    assert sent == sent_with_images and sorted(reduced) == ["0", "1", "2", "mix", "tower"]
    # The shard without images prefetches the first layer while the other is still at the tower.
    assert [gathers.count(layer) for layer in "012"] == [3, 2, 2]
    assert [count for _, count in events] == [5, 6, 6], "the next layer's gather has started"


class Stacked(nn.Module):
    """Two stacks, which share a weight. The top module also differentiates one by its input."""

    def __init__(self):
        super().__init__()
        self.vision, self.text = Net(lambda model, h: h), Net(lambda model, h: h.tanh())
        self.text.mix = self.vision.mix

    def forward(self, x, images=None, saliency=False):
        x = read(self, x) * (1 if images is None else self.vision(images))
        if saliency:
            x = x * torch.autograd.grad(self.text(probe := x.detach().requires_grad_()), probe)[0]
        return self.text(x)


def stacks(spec):
    images, sent = own(2, 4) if dist.get_rank() else None, []

    def accumulate(model):
        with model.no_sync():
            model(own(5, 4, seed=1), images, saliency=not dist.get_rank()).backward()
        model(own(5, 4), images).backward()

    sharded = assert_like_ddp(Stacked, accumulate, spec)
    for is_hooked in (False, True, False):
        with contextlib.ExitStack() as hooks, sharded._world.recording() as log:
            if is_hooked and not dist.get_rank():
                hooks.enter_context(sharded.text.layers[1].register_forward_hook(lambda *_: None))
            with mock.patch.object(
                World, "consistency_check", autospec=True, side_effect=World.consistency_check
            ) as check:
                sharded(own(5, 4)).backward()
        sent.append((check.call_count, sum(each.exchange.cause == "eager modules" for each in log)))

    trial = ported(Stacked(), spec, autograd=False)
    loss, _ = trial.value_and_grad(
        {name: each.detach() * 2 for name, each in trial.named_parameters()}, own(5, 4), images
    )
    doubled = {name: parameter * 2 for name, parameter in Stacked().named_parameters()}
    parity.assert_close(loss, torch.func.functional_call(Stacked(), doubled, (own(5, 4), images)).detach())
    return sent


@pytest.mark.parametrize("spec", [FSDP, pytest.param(DP, marks=pytest.mark.slow)])
def test_a_stack_is_one_program_unless_a_shard_must_run_it_layer_by_layer(spec):
    first, second = ranks.run(2, stacks, spec)
    whole, hooked, again = first
    assert first == second and whole == again and hooked[1] > 0
    # The call, the stack's forward under fsdp, the end of forward, its backward, and the end of backward.
    assert whole == (5 if spec == FSDP else 4, 0)


def split_over_tp():
    sharded, reference, x = ported(Net(), TP), Net(), torch.randn(5, 4)
    sharded(x).backward()
    reference(x).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(reference))
    with FlopCounterMode(display=False) as counter, sharded._world.recording() as log:
        sharded(x)
    assert counter.get_total_flops() == 2 * 5 * (16 + 3 * 48 // 2)
    assert [kind for kind, _ in collectives(log)] == ["all_reduce"] * 3

    def noisy(model, h):
        return nn.functional.dropout(h, 0.5) * random.random()

    sharded = ported(Net(noisy), TP)
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    loss = sharded(x).item()
    with pytest.raises(shardfx.RunError, match="of one data shard took different paths"):
        ported(Net(lambda model, h: read(model, h) + dist.get_rank()), TP)(x)
    return loss


def test_tensor_parallel_ranks_split_the_layers_and_draw_alike_in_eager_code():
    first, second = ranks.run(2, split_over_tp)
    assert first == second


class Counted(Layer):
    """Has Python state, a buffer that it writes through `.data`, and an activation for its caller."""

    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, random.Random(dist.get_rank())
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, h):
        self.calls += 1
        self.mean.data.lerp_(h.detach().mean(0), 0.5)
        return super().forward(h) * self.generator.random() / self.calls + self.mean


class Storing(Layer):
    def forward(self, h):
        self.penalty = h.abs().mean()
        return super().forward(h)


def python_state():
    def steps(model, count=3):
        for step in range(count):
            (loss := model(own(5, 4, seed=step))).backward()
        return loss.detach()

    assert_like_ddp(lambda: Net(lambda model, h: h, Counted), steps)

    def penalized(model, h):
        h = model.tower(read(model, h))
        return h * model.tower.penalty * sum(parameter.square().sum() for parameter in model.parameters())

    def with_storing():
        model = Net(penalized)
        model.tower.__class__, model.layers[2].up.weight = Storing, model.layers[0].up.weight
        return model

    assert_like_ddp(with_storing, steps)

    def logged(model):
        log = []
        model.module.layers[1].up.register_forward_hook(lambda module, args, output: log.append(output))
        (model(own(5, 4)) + log[0].square().sum()).backward()
        return [each.detach() for each in log]

    assert_like_ddp(lambda: Net(lambda model, h: h), logged)

    def moving_rows(model, h):
        moved, mask = h.clone(), h[:, 0] == h[:, 0].max()
        moved[mask.roll(1)] = h[mask]
        return moved

    assert_like_ddp(lambda: Net(moving_rows), lambda model: steps(model, 1))


def test_python_state_randomness_and_hooks_act_as_under_ddp():
    ranks.run(2, python_state)


class Returning(Layer):
    def forward(self, h, part):
        return self.down.bias.exp(), h[part] if part else h, h.detach().clone()


class Normed(Layer):
    def forward(self, h):
        return kernels.Norm.apply(h, self.down.bias, 1e-3)


def with_tower(kind, body):
    model = Net(lambda model, h: body(model, read(model, h)))
    model.layers, model.spare, model.tower.__class__ = nn.ModuleList(), nn.Linear(4, 6), kind
    return model


def shared_with_the_caller():
    def backward(model):
        model(own(5, 4)).backward(retain_graph=True)

    def swapping(model, h):
        doubled = {name: weight * 2 for name, weight in model.tower.named_parameters()}
        return model.tower(torch.func.functional_call(model.tower, doubled, (h,)))

    def lending(model, h):
        own_up, model.tower.up = model.tower.up, model.spare
        h = model.tower(h) * own_up(h).mean()
        model.tower.up = own_up
        return h

    def writing(model, h):
        for part in (None, slice(2)):
            term, same, cloned = model.tower(h, part)
            same += term
            cloned *= 2
        return h + cloned

    def caching(model, h):
        with parametrize.cached():
            return model.tower(h) @ model.tower.up.weight[:4]

    def parametrized():
        model = with_tower(Layer, caching)
        parametrize.register_parametrization(model.tower.up, "weight", nn.Tanh())
        return model

    assert_like_ddp(lambda: with_tower(Layer, swapping), backward)
    assert_like_ddp(lambda: with_tower(Returning, writing), backward)
    assert_like_ddp(lambda: with_tower(Layer, lending), backward)
    assert_like_ddp(parametrized, backward)
    assert_like_ddp(lambda: with_tower(Normed, lambda model, h: model.tower(h)), backward)


def test_a_compiled_module_shares_weights_arguments_and_contexts_with_eager_code():
    ranks.run(2, shared_with_the_caller)


class Aliasing(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.table = torch.ones(5, 4)

    def forward(self, h, alias):
        out = super().forward(h * 1)
        return out, alias(self, h, out)


def aliased_results():
    aliases = [
        lambda self, h, out: out[1:3].t(),
        lambda self, h, out: out.detach(),
        lambda self, h, out: h.detach(),
        lambda self, h, out: self.total,
        lambda self, h, out: self.table[:2],
    ]
    for alias in aliases:

        def body(model, h, alias=alias):
            out, other = model.tower(h := read(model, h), alias)
            other += 1
            return out * other.sum() + h * model.tower.table + model.tower.total

        def make(body=body):
            model = Net(body)
            model.layers, model.tower = nn.ModuleList(), Aliasing()
            return model

        assert_like_ddp(make, lambda model: model(own(5, 4)).backward())


def test_a_write_to_a_result_reaches_what_it_is_an_alias_of():
    ranks.run(2, aliased_results)


def zeroing(model, h):
    model.layers[1].up.weight[0].data.zero_()
    return h


def writing_late(model, h):
    first, second = (layer.down.weight.detach().numpy() for layer in model.layers[:2])
    h = model.tower(h)  # which releases both
    first += second
    return h


def with_noise(model, h):
    weight = model.tower.up.weight
    clean, weight.data = weight.data, weight.data + 1
    h = model.layers[0](model.tower(h)) * (h[:, None] * weight).mean(1)
    weight.data = clean
    return model.tower(h)


def binarizing(model, h):
    """Keeps the real values in an attribute, and reads the gradient that an earlier step has left."""
    weight = model.tower.up.weight
    weight.original = getattr(weight, "original", weight.data.clone()) - 0.2
    weight.data = weight.original.sign()
    return model.tower(h) * (1 if weight.grad is None else 2)


def decaying(model, h):
    model.layers[0].up.weight.data = model.layers[0].up.weight.data / 2
    return h


def assigning_after_use(model, h):
    h = model.tower(h)
    model.tower.up.weight.data = model.tower.up.weight.data * 2
    return h


def two_forwards(model):
    (model(own(5, 4)) + model(own(5, 4, seed=1))).backward()


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = Net(lambda model, h: h), Net(lambda model, h: h).requires_grad_(False)

    def forward(self, x):
        loss = self.query(x)
        with torch.no_grad():
            for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
                if key.dim() == 1:
                    key.lerp_(query, 0.5)
                else:
                    key.data = key.data * 0.9 + query.data * 0.2
            target = self.key(x)
        return loss * target


def written_weights(spec):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(2):
            optimizer.zero_grad(set_to_none=False)
            (loss := model(own(5, 4, seed=step - 100 * dist.get_rank() * (spec == TP)))).backward()
            optimizer.step()
        ours = hasattr(model, "full_state_dict")
        return loss.detach(), dict(model.full_state_dict() if ours else model.module.state_dict())

    for body in (zeroing, writing_late, with_noise, binarizing):
        assert_like_ddp(lambda body=body: Net(body), train, spec)
    if spec != TP:
        assert_like_ddp(Momentum, train, spec)
        assert_like_ddp(Momentum, two_forwards, spec)


@pytest.mark.parametrize("spec", [FSDP, *(pytest.param(spec, marks=pytest.mark.slow) for spec in (DP, TP))])
def test_forward_may_write_to_its_weights_as_under_ddp(spec):
    ranks.run(2, written_weights, spec)


def old_values():
    def in_place(model, h):
        model.layers[0].up.weight.data.mul_(0.5)
        return h

    assert_like_ddp(lambda: Net(assigning_after_use), two_forwards, f"{DP}\neager **")
    assert_like_ddp(lambda: Net(decaying), two_forwards)
    with pytest.raises(shardfx.RunError, match=r"layers\.0\.up\.weight was changed in place between"):
        two_forwards(ported(Net(in_place)))


def test_backward_gets_a_weights_old_values_after_an_assignment_or_raises():
    ranks.run(2, old_values)


def bad_batch():
    for body in (lambda model, h: h, read):
        model = shardfx.compile(Net(body), FSDP, per_rank=True, autograd=True, timeout=20)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(own(5, 4), images=own(2, 3))
        with warnings.catch_warnings(record=True, action="always", category=shardfx.ShardfxWarning) as warned:
            model(own(5, 4), images=own(2, 4)).backward()
        messages = [str(warning.message) for warning in warned]
        assert len(messages) == (body is read) and not any("in tower" in message for message in messages)


def test_a_batch_that_fails_in_eager_code_too_leaves_later_calls_compiled():
    ranks.run(2, bad_batch)


def checkpointed_with_a_seed():
    def dropping(model, h):
        return nn.functional.dropout(h, 0.5, model.training)

    for spec in (DP, f"{DP}\neager **"):
        model = with_tower(Layer, None)
        model.body = dropping
        sharded, x = ported(model, spec, seed=3), own(5, 4).requires_grad_()
        with pytest.raises(shardfx.RunError, match="Leave out seed="):
            checkpoint(lambda x, sharded=sharded: sharded(x).exp(), x, use_reentrant=False).backward()
    checkpoint(sharded.eval(), x, use_reentrant=False).backward()
    assert x.grad.any()


def test_a_recomputed_call_cannot_repeat_the_draws_of_a_seed():
    ranks.run(2, checkpointed_with_a_seed)


class TwoResults(Layer):
    def forward(self, h):
        return self.up(h)[:, :4], (self.down.bias * 0).sqrt()


def autograd_uses():
    def twice(model):
        x = own(5, 4).requires_grad_()
        loss = model(x) * model(own(3, 4, seed=1), own(2, 4) if dist.get_rank() else None)
        (saliency,) = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
        return saliency, x.grad

    sharded, reference = ported(Net()), Net()
    parity.assert_close(twice(sharded), twice(reference))
    for parameter in reference.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad / 2
        dist.all_reduce(parameter.grad)
    parity.assert_close(sharded.full_grads(), parity.gradients(reference))

    def second_unused():
        model = Net(lambda model, h: checkpoint(model.tower, read(model, h), use_reentrant=False)[0])
        model.tower.__class__ = TwoResults
        return model

    assert_like_ddp(second_unused, lambda model: model(own(5, 4)).backward())

    def own_gradient(model):
        loss = model(own(5, 4))
        (gradient,) = torch.autograd.grad(loss, model.module.mix, retain_graph=True)
        loss.backward()
        return gradient

    assert_like_ddp(Net, own_gradient, DP)
    sharded, reference = ported(Net()), DistributedDataParallel(Net(), find_unused_parameters=True)
    checkpoint(sharded, own(5, 4), use_reentrant=False).backward()
    reference(own(5, 4)).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(reference.module))


@pytest.mark.slow
def test_backward_may_be_repeated_partial_or_checkpointed():
    ranks.run(2, autograd_uses)


def whole_loop(folder):
    reference = DistributedDataParallel(Net(), find_unused_parameters=True)
    sharded, x = ported(Net(), f"{FSDP}\nprecision compute=bf16", autograd=False), own(5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        expected = reference(x)
    expected.backward()
    loss, gradients = sharded.value_and_grad(dict(sharded.named_parameters()), x)
    assert sharded.mix.grad is None and torch.equal(loss, sharded.forward_backward(x))
    parity.assert_close(gradients["mix"].full_tensor(), sharded.full_grads()["mix"])
    parity.assert_close([loss, sharded.evaluate(x)], [expected.detach()] * 2)
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    torch.testing.assert_close(sharded.clip_grad_norm_(0.1), norm, rtol=0.02, atol=0)
    torch.optim.SGD(sharded.parameters(), lr=1).step()
    shardfx.save(folder, sharded)
    shardfx.load(folder, fresh := ported(Net(), f"{DP}\nprecision compute=bf16 params=bf16", autograd=False))
    torch.testing.assert_close(fresh.forward_backward(x), sharded.evaluate(x), rtol=0.05, atol=0)
    if dist.get_rank() == 0:
        with torch.no_grad():
            assert sharded(x).isfinite()

    sharded, reference = ported(Net(), DP), Net()
    for batch in sharded.join([x, x] if dist.get_rank() == 0 else [x]):
        sharded.zero_grad()
        sharded(batch).backward()
    (reference(own(5, 4, seed=-100 * dist.get_rank())) / 2).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(reference))
    with sharded._world.recording() as log, sharded.no_sync():
        sharded(x).backward()
    assert not log


def test_precision_clipping_checkpoints_and_uneven_batches(tmp_path):
    ranks.run(2, whole_loop, tmp_path / "saved")


class Summing(Layer):
    def forward(self, h):
        dist.all_reduce(total := h.detach().sum())
        return super().forward(h) + total / 10


def refused():
    def failing(model, h):
        if read(model, h) is not None and dist.get_rank():
            raise ValueError("a bad batch")
        return h

    sharded = ported(Net(failing))
    with pytest.raises(ValueError if dist.get_rank() else shardfx.RunError, match="a bad batch"):
        sharded(own(5, 4))
    sharded.module.body = read
    sharded(own(5, 4)).backward()

    def halving(model, h):
        model.tower.up.weight.data.mul_(0.5)
        return model.tower(h)

    for how, body, spec in [
        ("differently", lambda model, h: h + model.tower.up.weight[0].data.add_(h[0].detach()), FSDP),
        ("in another dtype", halving, f"{FSDP}\nprecision compute=bf16 params=bf16"),
        ("after using it", assigning_after_use, FSDP),
        ("during backward", lambda model, h: checkpoint(halving, model, h, use_reentrant=True), FSDP),
    ]:
        with pytest.raises(shardfx.RunError, match=rf"changed the parameter tower\.up\.weight {how}"):
            ported(Net(body), spec)(own(5, 4)).backward()
    loss = sharded(own(5, 4))
    torch.optim.SGD(sharded.parameters(), lr=0.1).step()
    with pytest.raises(shardfx.RunError, match="between a forward call and its backward"):
        loss.backward()
    with pytest.raises(shardfx.RunError, match="wait for different things"):
        (sharded(own(5, 4)), sharded(own(5, 4)))[dist.get_rank()].backward()
    assert type(sharded.mix.grad).__name__ == "ShardedTensor"

    sharded = assert_like_ddp(lambda: Net(layer=Summing), lambda model: model(own(5, 4)).backward())
    sharded.module.body = lambda model, h: model.layers[0](h) if dist.get_rank() else h
    with pytest.raises(shardfx.RunError, match="wait for different things"):
        sharded(own(5, 4))


def test_what_cannot_be_served_raises_on_all_ranks():
    ranks.run(2, refused)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Net(lambda model, h: h)

    def forward(self, x):
        return self.inner(read(self, x))


def test_plan_verify_and_tensor_take_the_largest_compiled_module():
    model, options = Outer(), {"example": (torch.randn(5, 4),), "per_rank": True}
    before, spec = copy.deepcopy(model.state_dict()), "mesh dp=2 tp=2\ninput ** (dp, ...)\nfsdp dp\ntensor tp"
    report = shardfx.verify(model, spec, **options)
    assert report.ok and "equal DDP: inner" in str(report) and ".max().item()" in str(report)
    with pytest.warns(shardfx.ShardfxWarning, match="covers only inner"):
        plan = shardfx.plan(model, FSDP, world_size=2, **options)
    assert plan.flops() == shardfx.plan(model.inner, FSDP, world_size=2, **options).flops()
    with pytest.raises(shardfx.CompileError, match="meta device"):
        shardfx.plan(copy.deepcopy(model).to("meta"), FSDP, world_size=2, **options)
    parity.assert_close(model.state_dict(), before)


def test_a_plan_takes_the_trained_one_of_two_copies():
    model = Momentum()
    model.query, model.key = model.key, model.query
    with pytest.warns(shardfx.ShardfxWarning, match="covers only key"):
        shardfx.plan(model, FSDP, world_size=2, example=(torch.randn(5, 4),), per_rank=True)


def too_little_to_cut():
    with pytest.raises(shardfx.SpecError, match=r"(?s)enough modules.*can cut only inner.*\.item\(\)"):
        ported(Outer(), "mesh pp=2\npipeline pp schedule=interleaved chunks=20", example=(torch.ones(5, 4),))


def test_a_pipeline_that_eager_code_leaves_too_little_to_cut_names_that_code():
    ranks.run(2, too_little_to_cut)
