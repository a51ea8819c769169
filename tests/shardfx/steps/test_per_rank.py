"""The per-rank view on real ranks, against DDP itself where DDP can run the case."""

import contextlib
import copy
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardfx
from shardfx.runtime.cluster import consistency
from shardfx.steps import calls
from shardfx.steps.accumulation import AccumulatingReduction
from tests.support import parity, ranks
from tests.support.models import build
from tests.support.per_rank import Net, loss_of

DP = "mesh dp=*\ninput ** (dp, ...)"
FSDP = f"{DP}\nfsdp dp"


def ported(model, spec=FSDP, **options):
    return shardfx.compile(model, spec, local_inputs=True, autograd=True, timeout=20, **options)


def own(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + 100 * dist.get_rank()))


class Body(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Linear(3, 4), body

    def forward(self, x):
        return self.body(self.layer(x))


def counted(h):
    dist.all_reduce(count := (h > 0).sum().float())
    return h.relu().sum() / count


def contrastive(h):
    logits = h @ torch.cat(differentiable.all_gather(h)).T
    return nn.functional.cross_entropy(logits, torch.arange(len(h)) + len(h) * dist.get_rank())


def logged_on_one_rank(h):
    dist.all_reduce(top := h.detach().amax(), dist.ReduceOp.MAX, async_op=True).wait()
    return h.square().sum() * (top if dist.get_rank() else 1)


def shuffled(h):
    first, swapped, part = h.detach().clone(), torch.empty_like(h), torch.empty_like(h[:2])
    dist.broadcast(first, 1)
    dist.all_to_all_single(swapped, h.detach())
    dist.reduce_scatter_tensor(part, h.detach())
    return (h * first * swapped).sum() * part.sum()


def against_ddp():
    for body in (counted, contrastive, logged_on_one_rank, shuffled):
        theirs = DistributedDataParallel(Body(body))
        ours, x = ported(copy.deepcopy(theirs.module)), own(4, 3)
        losses = [model(x) for model in (ours, theirs)]
        for loss in losses:
            loss.backward()
        expected = [losses[1].detach(), parity.gradients(theirs.module)]
        parity.assert_close([losses[0].detach(), ours.full_grads()], expected, body.__name__)


def test_the_models_own_collectives_give_ddps_numbers():
    ranks.run(2, against_ddp)


def miscounted_and_mismatched():
    with pytest.raises(shardfx.CompileError, match="among 2 ranks, but mesh tp=2 has 1 data shards"):
        ported(Body(counted), "mesh tp=2\nparam layer.weight (tp, _)", strict=True)(torch.ones(4, 3))
    with pytest.raises(shardfx.RunError, match="among all 2 ranks, but mesh tp=2 has 1 data shards"):
        ported(Body(counted), "mesh tp=2\nparam layer.weight (tp, _)")(torch.ones(4, 3))
    with pytest.raises(shardfx.RunError, match="would run different collectives"):
        ported(Body(counted if dist.get_rank() else torch.sum))(own(4, 3))


def test_collectives_that_would_miscount_or_hang_are_refused():
    ranks.run(2, miscounted_and_mismatched)


def synchronized(spec):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    sharded = ported(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)), spec)
    x, (index, _) = torch.randn(8, 3), sharded.data_shard
    output = sharded(x.split([3, 5])[index])
    output.tanh().sum().backward()
    ((expected := model(x)).tanh().sum() / 2).backward()
    parity.assert_close(
        [output.detach(), sharded.full_grads(), dict(sharded.named_buffers())],
        [expected.detach().split([3, 5])[index], parity.gradients(model), dict(model.named_buffers())],
    )


@pytest.mark.parametrize(
    ("spec", "size"), [(FSDP, 2), ("mesh dp=2 tp=2\ninput ** (dp, ...)\nparam 0.weight (tp, _)", 4)]
)
def test_sync_batch_norm_sees_every_shards_samples_once(spec, size):
    ranks.run(size, synchronized, spec)


def experts():
    model, example, _ = build("mixtral", batch=5)
    reference, spec = copy.deepcopy(model), "mesh ep=2\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)"
    batches = [
        {name: it[:2, :3] for name, it in example.items()},
        {name: it[2:] for name, it in example.items()},
    ]
    sharded = ported(model, spec)
    with sharded._world.recording() as log:
        sharded(**batches[dist.get_rank()]).loss.backward()
    (sum(reference(**batch).loss for batch in batches) / 2).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(reference))
    sent = [it.exchange.collective for it in log]
    assert any(it.ragged for it in sent) and not any("experts" in name for it in sent for name in it.params)


def test_tokens_go_to_their_experts_and_no_expert_travels():
    ranks.run(2, experts)


def one_token_to_halve():
    model, example, _ = build("mixtral", num_hidden_layers=1)
    sharded = ported(model, "mesh ep=2\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\noverlap on")
    with pytest.raises(
        shardfx.RunError, match=r"^A data shard seems to have too few tokens for `overlap on`"
    ):
        sharded(example["input_ids"][:1, : 1 if dist.get_rank() else 4]).logits.sum().backward()


def test_a_shard_with_too_few_tokens_for_overlap_is_told_so_first():
    ranks.run(2, one_token_to_halve)


def net_and_batch(rows):
    torch.manual_seed(0)
    return Net(["none"] * 2, normed=False, tied=False), {"x": own(rows, 8), "index": torch.zeros(rows).long()}


def accumulated():
    model, batch = net_and_batch(4)
    sharded, sent = ported(model, DP), []
    for step in range(4):
        with sharded._world.recording() as log, sharded.no_sync() if step < 3 else torch.enable_grad():
            loss_of(sharded, **batch).backward()
        sent.append(sum(it.sent_bytes for it in log))
    trained = sum(math.prod(it.shape) * 4 for it in sharded.parameters() if it.grad is not None)
    assert sent == [0, 0, 0, trained]

    optimizer = torch.optim.SGD(sharded.parameters(), lr=0.1)
    with sharded.no_sync():
        loss_of(sharded, **batch).backward()
    optimizer.step()
    return sharded.embed.weight.to_local().detach()


def test_no_sync_sends_nothing_and_a_step_without_a_sync_keeps_replicas_equal():
    first, second = ranks.run(2, accumulated)
    assert torch.equal(first, second)


def accumulated_in_place(bucket, logging_ranks):
    model, batch = net_and_batch(4)
    plain = DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
    sharded, logged = ported(model, f"{DP}\nbucket {bucket}"), []
    if dist.get_rank() in logging_ranks:
        model.embed.weight.register_hook(lambda gradient: logged.append(None))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, sharded)]
    for set_to_none in (False, True):
        for step in range(3):
            for each in (plain, sharded):
                with each.no_sync() if step < 2 else torch.enable_grad():
                    loss = loss_of(each, **batch) * (step + 1)
                    with mock.patch.object(calls, "accumulate", wraps=calls.accumulate) as add:
                        loss.backward()
            # A hook on any rank leaves the adding to autograd. Otherwise it was done during the backward.
            terms = add.call_args.args[1]
            assert bool(terms) == (step > 0 or set_to_none) * (not logging_ranks)
            for name, term in terms.items():
                assert term.data_ptr() == model.get_parameter(name).grad.to_local().data_ptr()
        expected = {name: parameter.grad for name, parameter in plain.module.named_parameters()}
        parity.assert_close(sharded.full_grads(), expected, bucket)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert len(logged) == (6 if dist.get_rank() in logging_ranks else 0)


@pytest.mark.parametrize(("bucket", "logging_ranks"), [("200B", ()), ("off", ()), ("1MiB", (0,))])
def test_no_sync_adds_each_bucket_to_the_gradients_as_it_is_computed(bucket, logging_ranks):
    ranks.run(2, accumulated_in_place, bucket, logging_ranks)


class Reused(nn.Module):
    """`twice` gets the sum of two products. With `twins`, one product is the gradient of two weights."""

    def __init__(self, twins):
        super().__init__()
        self.twins, self.bias = twins, nn.Parameter(torch.randn(4))
        self.twice, self.left, self.right = (nn.Parameter(torch.randn(4, 4) / 2) for _ in range(3))

    def forward(self, x):
        h = (x @ self.twice).tanh() @ self.twice + self.bias
        return (h @ (self.left + self.right) if self.twins else h @ self.left @ self.right).square().mean()


def accumulated_by_matmuls(twins, backend):
    torch.manual_seed(0)
    model, start, are_in_place = Reused(twins), AccumulatingReduction.start, []
    plain = DistributedDataParallel(copy.deepcopy(model))
    sharded = ported(model, f"{DP}\nbucket 1MiB", backend=backend)

    def note_and_start(reduction, bucket):
        are_in_place.append(reduction.bucket is not None and bucket.is_set_to(reduction.bucket))
        return start(reduction, bucket)

    with mock.patch.object(AccumulatingReduction, "start", note_and_start):
        for step, each in itertools.product(range(3), (plain, sharded)):
            with each.no_sync() if step < 2 else torch.enable_grad():
                each(own(5, 4, seed=step)).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(plain.module))
    assert are_in_place == [False, not twins, not twins]


@pytest.mark.parametrize(
    ("twins", "backend"),
    [(False, "eager"), (True, "eager"), pytest.param(False, "inductor", marks=pytest.mark.slow)],
)
def test_no_sync_computes_gradients_on_top_of_the_earlier_ones(twins, backend):
    ranks.run(2, accumulated_by_matmuls, twins, backend)


def compiles_and_rounds(options):
    model, _ = net_and_batch(2)
    sharded = shardfx.compile(model, FSDP, local_inputs=True, loss=loss_of, **options)
    for audits in map(sharded._steps.audits.__getitem__, ("train", "autograd")):
        audits.due = math.inf
    rounds = []
    for step in range(5):
        batch = net_and_batch(4 if dist.get_rank() else 2 + step)[1]
        with mock.patch.object(consistency, "_shift", wraps=consistency._shift) as messages:
            if options.get("autograd"):
                loss_of(sharded, **batch).backward()
            else:
                sharded.forward_backward(**batch)
        rounds.append(messages.call_count)
    return sharded._steps.cache.compiles.total(), rounds[-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"autograd": True}, [(2, 2), (1, 2)]), ({"per_rank": True}, [(2, 1), (1, 1)]), ({}, [(2, 1), (2, 1)])],
)
def test_a_shard_compiles_alone_and_a_steady_call_takes_one_round(options, expected):
    assert ranks.run(2, compiles_and_rounds, options) == expected


def joined():
    model, batch = net_and_batch(3)
    reference, sharded = copy.deepcopy(model), ported(model)
    for given in sharded.join([batch] if dist.get_rank() == 0 else []):
        (output := sharded(**given)).square().mean().backward()
    (reference(**batch).square().mean() / 2).backward()
    return output.shape, sharded.full_grads(), parity.gradients(reference)


def test_a_shard_that_has_run_out_adds_zeros():
    (shape, found, expected), (empty, *_) = ranks.run(2, joined)
    assert (shape, empty) == ((3, 8), (0, 8))
    parity.assert_close(found, expected)


def dropping(**options):
    return ported(nn.Sequential(nn.Linear(3, 64, bias=False), nn.Dropout(0.5)), **options)


def random_streams(per_rank):
    one, other, x = dropping(per_rank=per_rank), dropping(per_rank=per_rank), own(4, 3)
    state = torch.get_rng_state()
    first, second = one(x) == 0, other(x) == 0
    torch.set_rng_state(state)
    assert torch.equal(one(x) == 0, first) and not torch.equal(first, second)
    output = checkpoint(lambda x: one(x) ** 2, x.requires_grad_(), use_reentrant=False)
    output.sum().backward()
    # The output is quadratic in x, so this holds only if backward saw forward's mask.
    parity.assert_close((x * x.grad).sum().detach() / 2, output.sum().detach())
    seeded = [dropping(per_rank=per_rank, seed=3)(x) == 0 for _ in range(2)]
    assert torch.equal(*seeded)


@pytest.mark.parametrize("per_rank", [True, False])
def test_random_ops_follow_torchs_generator(per_rank):
    ranks.run(2, random_streams, per_rank)


def time_major():
    model, x = nn.Linear(3, 2), torch.randn(4, 5, 3)
    expected = model(x).square().mean().detach()
    spec = "mesh dp=2\ninput x (_, dp, _)\nmicrobatches 2"
    sharded = shardfx.compile(model, spec, local_inputs=True, loss=lambda model, x: model(x).square().mean())
    parity.assert_close(sharded.forward_backward(x.split([2, 3], 1)[dist.get_rank()]), expected)


def test_the_global_view_joins_along_the_dim_that_the_spec_names():
    ranks.run(2, time_major)


def saved(folder):
    sharded = ported(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    sharded(own(4, 3)).sum().backward()
    before = sharded.module[1].running_mean.clone()
    shardfx.save(folder, sharded)
    fresh = ported(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    shardfx.load(folder, fresh)
    return before, fresh.module[1].running_mean


def test_a_checkpoint_has_the_first_shards_buffers(tmp_path):
    (first, loaded), (second, loaded_too) = ranks.run(2, saved, tmp_path / "saved")
    assert not torch.equal(first, second) and torch.equal(loaded, first) and torch.equal(loaded_too, first)


def with_own_buffers(folder, background):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    ours, fresh = ported(copy.deepcopy(model), broadcast_buffers=False), ported(copy.deepcopy(model))
    for step in range(3):
        for each in (ours, model):
            each(own(4, 3, seed=step)).sum().backward()
        if saving := shardfx.save(folder / str(step), ours, background=background):
            saving.wait()
    parity.assert_close(dict(ours.named_buffers()), dict(model.named_buffers()))
    shardfx.load(folder / "2", fresh)
    return ours.module[1].running_mean, fresh.module[1].running_mean


@pytest.mark.parametrize("background", [False, True])
def test_without_the_broadcast_each_shard_keeps_its_buffers_even_when_saving(tmp_path, background):
    (first, loaded), (second, loaded_too) = ranks.run(2, with_own_buffers, tmp_path, background)
    assert not torch.equal(first, second) and torch.equal(loaded, first) and torch.equal(loaded_too, first)


@pytest.mark.parametrize("autograd", [False, True])
@pytest.mark.parametrize("images", [None, torch.ones(2, 3)])
def test_verify_takes_a_batch_for_each_shard(autograd, images):
    batches = [{"x": torch.randn(rows, 8), "index": torch.randint(rows, (rows,))} for rows in (3, 5)]
    batches[1]["images"] = images
    model, options = (
        Net(["flip", "edges"], normed=True, tied=True),
        {"autograd": True} if autograd else {"loss": loss_of},
    )
    spec = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam **.up.weight (tp, _)\nfsdp dp"
    report = shardfx.verify(model, spec, example=batches, per_rank=True, **options)
    assert report.ok and "equals DDP" in str(report), report


def test_a_plan_and_a_search_are_for_one_shards_batch():
    model, example, _ = build("mlp", batch=4)
    alone = shardfx.plan(model, "mesh dp=1", example=example)
    assert shardfx.plan(model, FSDP, example=example, world_size=4, per_rank=True).flops() == alone.flops()
    plans = shardfx.search(model, example=example, world_size=2, per_rank=True)
    seconds = [plan.step_seconds() / (2 if plan.spec.data_axes else 1) for plan in plans]
    assert seconds == sorted(seconds)
    assert {plan.flops() for plan in plans if plan.spec.data_axes and not plan.spec.recompute} == {
        alone.flops()
    }


def adaptive_weights():
    results = []
    for wrap in (DistributedDataParallel, lambda model: ported(model, DP), ported):
        torch.manual_seed(0)
        model = wrap(Body(torch.tanh))
        x, weight = own(5, 3).requires_grad_(), model.module.layer.weight
        weight.square().sum().item()  # eager use gives a parameter a hook that averages
        model.require_backward_grad_sync = False
        model(own(2, 3, seed=1)).sum().backward()
        model.require_backward_grad_sync = True
        output = model(x)
        (saliency,) = torch.autograd.grad(output.sum(), x, retain_graph=True)
        if wrap is ported:
            with pytest.raises(shardfx.RunError, match=r"own gradient of layer\.weight"):
                torch.autograd.grad(output.sum(), weight)
            parity.assert_close(saliency, results[0][0])
            continue
        (gradient,) = torch.autograd.grad(output.abs().mean(), weight, retain_graph=True)
        (output.square().mean() * gradient.norm()).backward()
        results.append((saliency, gradient, torch.tensor(weight.grad.tolist())))
    parity.assert_close(*results)
    with pytest.raises(shardfx.CompileError, match="input x is a sparse"):
        model(own(2, 3).to_sparse())


def test_autograd_grad_gives_a_rank_its_own_gradient_between_accumulated_ones():
    ranks.run(2, adaptive_weights)


def unused_after_eager_use():
    model = ported(TwoHeads())
    model.module.unused.weight.square().sum().item()
    model(own(2, 3))[0].sum().backward()
    return [parameter.grad is None for parameter in model.parameters()]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        return self.used(x), self.unused(x)


def test_a_head_that_no_loss_uses_has_no_gradient_though_eager_code_has_read_it():
    assert ranks.run(2, unused_after_eager_use) == [[False, False, True, True]] * 2


def collectives_of_split_columns():
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][dist.get_rank() % 2]

    def body(h):
        dist.all_reduce(total := h.detach().sum(0), group=group)
        dist.all_gather(parts := [torch.empty_like(h), torch.empty_like(h)], h.detach(), group=group)
        return ((h + parts[0] - 2 * parts[1]) * total).square().sum()

    torch.manual_seed(0)
    reference = Body(body)
    spec = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam layer.* (tp, ...)"
    sharded = ported(copy.deepcopy(reference), spec)
    batches = torch.randn(2, 5, 3)
    (loss := sharded(batches[sharded.data_shard[0]])).backward()
    h = reference.layer(batches)
    parts = h.detach()
    losses = ((h + parts[0] - 2 * parts[1]) * parts.sum((0, 1))).square().sum((1, 2))
    losses.mean().backward()
    expected = losses[sharded.data_shard[0]].detach(), parity.gradients(reference)
    parity.assert_close((loss.detach(), sharded.full_grads()), expected)


@pytest.mark.slow
def test_collectives_take_an_operand_that_tensor_parallelism_has_split():
    ranks.run(4, collectives_of_split_columns)


class Offsets(nn.Module):
    """The gradients of `offset` and `scale` are those of the results, with no op in between."""

    def __init__(self, branches=False):
        super().__init__()
        self.layer, self.branches = nn.Linear(3, 4), branches
        self.offset, self.scale = nn.Parameter(torch.randn(5, 4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        if self.branches and len(x[x > 0]) % 2:  # which makes the model run eagerly
            x = -x
        return self.layer(x) + self.offset, self.scale


def two_calls_in_one_backward(branches):
    torch.manual_seed(0)
    model = Offsets(branches)
    plain = DistributedDataParallel(copy.deepcopy(model))
    with pytest.warns(shardfx.ShardfxWarning, match="eager") if branches else contextlib.nullcontext():
        sharded = ported(model, DP)
        for unsynced_call in range(2):
            for each in (plain, sharded):
                each.zero_grad()
                loss = 0
                for call in range(2):
                    with each.no_sync() if call == unsynced_call else torch.enable_grad():
                        output, scale = each(own(5, 3, seed=call))
                    loss = loss + (output * scale).square().mean()
                loss.backward()
            # Not `full_grads`, which would average what is left.
            for parameter, expected in zip(sharded.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(parameter.grad.to_local(), expected.grad)


@pytest.mark.parametrize("branches", [False, True])
def test_a_backward_through_calls_inside_and_outside_no_sync_averages_both(branches):
    ranks.run(2, two_calls_in_one_backward, branches)


def between_backwards(habit, parameters, is_first):
    if habit == "a probe on one rank" and is_first:
        torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1).step()
    for parameter in parameters:
        if habit == "own divisors":
            parameter.grad.div_(2 + dist.get_rank())
        if habit == "one rank drops its gradients" and is_first:
            parameter.grad = None


def trained_with_habit(model, habit):
    """Two steps of two backwards each. Return the weights, and what the script has logged."""
    optimizer, parameters, logged = torch.optim.SGD(model.parameters(), lr=0.1), list(model.parameters()), []
    is_first, sizes = dist.get_rank() == 0, [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes))
    for parameter, piece in zip(parameters, flat.split(sizes), strict=True):
        if habit == "flat gradients":
            parameter.grad = piece.view(parameter.shape)
        if habit == "plain gradients":
            parameter.grad = torch.zeros(parameter.shape)
        if habit == "hook on one rank" and is_first:
            parameter.register_hook(lambda gradient: logged.append(gradient.norm().item()))
    for step in range(4):
        with torch.enable_grad() if step % 2 else model.no_sync():
            output, scale = model(own(5, 3, seed=step))
            (output * scale).square().mean().backward()
        if not step % 2:
            between_backwards(habit, parameters, is_first)
            continue
        if habit == "flat gradients":
            is_ddp = isinstance(model, DistributedDataParallel)
            nn.utils.clip_grad_norm_(parameters, 0.1) if is_ddp else model.clip_grad_norm_(0.1)
            logged.append(flat.clone())
        if habit == "ranks step in turn" and not is_first:
            dist.barrier()
        optimizer.step()
        if habit == "ranks step in turn" and is_first:
            dist.barrier()
        flat.zero_() if habit == "flat gradients" else optimizer.zero_grad()
    # Under DDP a hook gets this rank's gradient, so only the number of its calls is the same.
    log = logged if habit == "flat gradients" else len(logged)
    return [parameter.tolist() for parameter in parameters], log


def habit_against_ddp(spec, habit, branches):
    torch.manual_seed(0)
    model = Offsets(branches)
    expected, expected_log = trained_with_habit(DistributedDataParallel(copy.deepcopy(model)), habit)
    with pytest.warns(shardfx.ShardfxWarning, match="eager") if branches else contextlib.nullcontext():
        weights, log = trained_with_habit(ported(model, spec), habit)
    parity.assert_close(list(map(torch.tensor, weights)), list(map(torch.tensor, expected)))
    torch.testing.assert_close(log, expected_log)


@pytest.mark.parametrize(
    ("spec", "habit", "branches"),
    [
        (DP, "flat gradients", False),
        (FSDP, "flat gradients", False),
        (f"{DP}\nbucket off", "plain gradients", False),
        (FSDP, "hook on one rank", False),
        (FSDP, "hook on one rank", True),
        (FSDP, "ranks step in turn", False),
        (DP, "a probe on one rank", False),
        (DP, "own divisors", False),
        (DP, "own divisors", True),
        (DP, "one rank drops its gradients", False),
        (DP, "one rank drops its gradients", True),
    ],
)
def test_a_ddp_scripts_habits_give_ddps_numbers(spec, habit, branches):
    ranks.run(2, habit_against_ddp, spec, habit, branches)


def saved_gradient():
    model, scale = ported(nn.Linear(3, 4), DP), torch.ones(4, 3, requires_grad=True)
    model(own(5, 3)).sum().backward()
    for write in (lambda: model(own(5, 3)).sum().backward(), lambda: model.clip_grad_norm_(0.1)):
        product = (scale * model.weight.grad).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_autograd_notices_a_write_to_a_gradient_that_it_has_saved():
    ranks.run(2, saved_gradient)


def compressed_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        output = (sharded := ported(nn.Linear(3, 4), f"{DP}\nprecision reduce=bf16"))(own(5, 3))
    assert output.dtype == torch.bfloat16
    sharded(own(5, 3)).square().sum().backward()
    gradient = sharded.full_grads()["weight"]
    assert gradient.dtype == torch.float32 and torch.equal(gradient, gradient.bfloat16().float())


def test_a_reduce_dtype_alone_rounds_gradients_and_leaves_the_scripts_autocast():
    ranks.run(2, compressed_under_autocast)


def plain_gradient_of_split_weight():
    sharded = ported(nn.Linear(3, 4), "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam weight (tp, _)")
    sharded.module.weight.grad = torch.zeros(4, 3)
    with (
        sharded.no_sync(),
        pytest.raises(shardfx.RunError, match=r"weight is sharded and its \.grad is a plain"),
    ):
        sharded(torch.ones(5, 3)).sum().backward()


@pytest.mark.slow
def test_no_sync_refuses_a_plain_gradient_that_tensor_parallelism_would_split():
    ranks.run(4, plain_gradient_of_split_weight)
