"""Third-party kernels run in the step: Functions that cannot be traced, and custom ops that write."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import shardfx
from shardfx.compiler.capture.kernels import OpaqueFunctions
from shardfx.compiler.ir.graph import body, op_name
from shardfx.compiler.rules.check_custom import check_user_rules
from shardfx.compiler.rules.custom import FUNCTION_RULES
from shardfx.compiler.rules.table import RULES
from shardfx.passes.request import Backend
from tests.support import ranks
from tests.support.kernels import Flip, Gate, Net, Norm, PositiveSquares, raw
from tests.support.simulated import CPU, assert_parity, run
from tests.support.varying import Varying

DP = "mesh dp=2\ninput ** (dp, ...)\n"
FSDP = DP + "fsdp dp\n"


@pytest.fixture(autouse=True)
def forget_rules():
    with mock.patch.dict(RULES):
        yield
    FUNCTION_RULES.clear()


def batch(rows=4, length=5):
    return {"x": torch.randn(rows, length, 3)}


def calls(ours, name):
    return [node for node in body(ours.programs[0].graph) if op_name(node) == name]


def register_rules():
    shardfx.register_rule(Norm, "... _, _ -> ... _")
    shardfx.register_rule(Gate, "..., ... -> ...")
    shardfx.register_rule(PositiveSquares, "... ->", summed="...")


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.scale = middle, nn.Linear(3, 6), nn.Parameter(torch.rand(6) + 0.5)
        self.register_buffer("total", torch.zeros(6))

    def forward(self, x):
        return (self.middle(self, self.first(x)) * self.scale).square().mean()


@pytest.mark.parametrize(
    "spec", [FSDP, FSDP + "recompute layers.0\noffload activations layers.1", "mesh pp=2\npipeline pp"]
)
def test_raw_kernels_need_no_rule(spec):
    forward = vars(Norm)["forward"]
    assert_parity(Net(), spec, batch())
    assert vars(Norm)["forward"] is forward


def test_other_threads_and_torchs_own_functions_keep_their_methods():
    own = Norm.forward, Norm.backward
    with OpaqueFunctions([Norm], CPU, None, bool).active(), ThreadPoolExecutor() as pool:
        assert Norm.forward is not own[0]
        assert pool.submit(lambda: (Norm.forward, Norm.backward)).result() == own
    with pytest.raises(shardfx.CompileError, match="takes no rule"):
        shardfx.register_rule(Function, "... -> ...")


@pytest.mark.slow
def test_raw_kernels_run_between_inductors_kernels():
    assert_parity(Net(), "mesh dp=1", batch(), backend=Backend(fused=True))


def test_one_program_serves_all_sizes():
    model = Around(lambda self, h: h + Flip.apply(Norm.apply(h, self.scale, 0.1).mT)[2].square().mean())
    varying = Varying(model, FSDP).seen(batch(4, 5))
    for rows, length in [(6, 6), (8, 9), (4, 3)]:
        varying.check(batch(rows, length))
    assert len(varying.steps) == 1


def test_a_kernel_overwrites_only_what_nothing_else_reads():
    def middle(self, h):
        # Eager PyTorch needs the copies, which the passes remove.
        a, b = h.sin(), h.cos()
        return Gate.apply(a.clone(), b.clone()) + Gate.apply(h.exp().clone(), h * 2) + h.exp() * a * b

    donated = [
        node.kwargs["donated"]
        for node in calls(assert_parity(Around(middle), "mesh dp=1", batch()), "Gate_backward")
    ]
    assert any(donated) and not all(len(it) == 2 for it in donated)


class Rectify(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.positive = x > 0
        raw(x)[raw(x) < 0] = 0
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.positive * 2


class DropNegativeGradients(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raw(grad)[raw(grad) < 0] = 0
        return grad.clone()


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, h: Rectify.apply(h.clone()) + h,
        lambda self, h: Rectify.apply(h) + h,
        lambda self, h: h.sin() * 2 + DropNegativeGradients.apply(h) * 2,
    ],
)
def test_a_raw_write_counts_even_if_it_changes_only_negative_values(middle):
    assert_parity(Around(middle), "mesh dp=1", batch())


class Count(Function):
    @staticmethod
    def forward(ctx, x, total):
        raw(total)[:] += raw(x).sum((0, 1))
        raw(x)[:] *= 3
        ctx.mark_dirty(x)
        ctx.total = total
        return x

    @staticmethod
    def backward(ctx, grad):
        raw(ctx.total)[:] += 1
        return grad * 3, None


def test_writes_to_a_buffer_and_to_a_dirty_input_are_kept():
    def middle(self, h):
        Count.apply(h := h + 1, self.total)
        return h

    assert_parity(Around(middle), FSDP, batch())


class OnlyBackward(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(-raw(grad := grad.contiguous()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_kernels_in_backward_alone_and_under_checkpointing(reentrant):
    def middle(self, h):
        return checkpoint(
            lambda h: OnlyBackward.apply(Norm.apply(h, self.scale, 0.1)), h, use_reentrant=reentrant
        )

    assert_parity(Around(middle), FSDP, batch())


class Drop(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = torch.rand(x.shape) < 0.5
        return torch.from_numpy(raw(x) * ctx.kept.numpy())

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept


def test_a_random_kernel_draws_the_same_when_it_is_recomputed():
    class Dropout(nn.Module):
        def forward(self, x):
            return Drop.apply(x).sin()

    model, example = nn.Sequential(nn.Linear(3, 6), Dropout()), batch()
    kept, again = (
        run(model, spec, example, lambda model, x: model(x).sum())
        for spec in ("mesh dp=1", FSDP + "recompute 1")
    )
    assert len(calls(again, "Drop")) == 2
    torch.testing.assert_close(again.grads, kept.grads)


OWN_GENERATOR = np.random.default_rng(0)


@torch.library.custom_op("shardfx_test::dropped", mutates_args=())
def dropped(x: Tensor, source: str) -> Tensor:
    if source == "torch, but not on samples" and x.min() > 0:
        raise ValueError("no negative values")
    draw = torch.from_numpy(OWN_GENERATOR.random(x.shape)) if source == "own" else torch.rand(x.shape)
    return (draw < 0.5).float()


@torch.library.custom_op("shardfx_test::uniform", mutates_args=(), tags=torch.Tag.nondeterministic_seeded)
def uniform(shape: list[int]) -> Tensor:
    return torch.rand(shape).round()


dropped.register_fake(lambda x, source: torch.empty_like(x))
uniform.register_fake(lambda shape: torch.empty(shape))


class Masked(nn.Module):
    """Returns each of two masks times the weight. The gradient of the sum is the sum of the masks."""

    def __init__(self, source):
        super().__init__()
        self.source, self.weight = source, nn.Parameter(torch.ones(4, 5, 3))

    def forward(self, x):
        masks = (uniform(x.shape) if self.source == "tagged" else dropped(x, self.source) for _ in range(2))
        return torch.stack([mask * self.weight for mask in masks])


@pytest.mark.parametrize(
    ("source", "spec"),
    [
        *((source, "mesh dp=1\nrecompute 0") for source in ("own", "torch, but not on samples", "tagged")),
        ("torch", "mesh tp=2\nrecompute 0"),
        ("torch", "mesh dp=1"),
    ],
)
def test_backward_sees_the_draws_of_a_custom_op(source, spec):
    def loss(model, x):
        masks = model(x) if "recompute" in spec else checkpoint(model, x, use_reentrant=False)
        return masks.sum(), masks.detach()

    ours = run(nn.Sequential(Masked(source)), spec, batch(), loss)
    first, second = ours.result[1]
    assert not first.equal(second) and ours.grads["0.weight"].equal(first + second)
    assert len(calls(ours, "dropped")) == {"torch": 4, "tagged": 0}.get(source, 2)


def test_stages_share_the_draws_of_a_custom_op_with_its_own_generator():
    def loss(model, x):
        mask = dropped(x, "own")
        return (model[1](model[0](x) * mask) * (1 - mask)).sum(), mask

    model, example = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), batch()
    total, mask = run(model, "mesh pp=2\npipeline pp", example, loss).result
    torch.testing.assert_close(total, (model[1](model[0](example["x"]) * mask) * (1 - mask)).sum())


@pytest.mark.parametrize(
    "spec",
    [
        FSDP,
        "mesh dp=2 cp=2\ninput x (dp, cp, _)\nmicrobatches 2\nrecompute layers.*",
        "mesh tp=2\nparam **.{gate,up}.weight (tp, _)\nparam **.down.weight (_, tp)\noverlap on",
    ],
)
def test_a_function_with_a_rule_runs_on_shards(spec):
    register_rules()
    with mock.patch.object(Flip, "apply", lambda x: [-x]):
        ours = assert_parity(Net(), spec, batch(8, 37), strict=True)
    assert not [it for it in ours.plan.collectives() if it.kind == "all_gather" and not it.params]
    check_user_rules(ours.partition.request.trace.graph, CPU)


class ClipGradient(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


@pytest.mark.parametrize(
    ("function", "rule", "middle"),
    [
        (Norm, "... d, d -> ... d", lambda self, h: Norm.apply(h, self.scale, 0.1)),
        (ClipGradient, "... -> ...", lambda self, h: ClipGradient.apply(h)),
    ],
)
def test_a_rule_that_is_false_for_forward_or_backward_is_caught(function, rule, middle):
    shardfx.register_rule(function, rule)
    with pytest.raises(shardfx.CompileError, match=f"is false for {function.__name__}"):
        check_user_rules(run(Around(middle), DP, batch()).partition.request.trace.graph, CPU)


@torch.library.custom_op("shardfx_test::sine", mutates_args=())
def sine(x: Tensor) -> Tensor:
    return x.sin()


@torch.library.custom_op("shardfx_test::sine_backward", mutates_args=("into",))
def sine_backward(grad: Tensor, x: Tensor, into: Tensor | None, scale: float) -> Tensor:
    into.copy_(grad * x.cos() * scale)
    return grad.abs()


sine.register_fake(torch.empty_like)
sine_backward.register_fake(lambda grad, *others: torch.empty_like(grad))


class Sine(Function):
    """As in flash-attn, backward has an op write to a part of a new tensor."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return sine(x)

    @staticmethod
    def backward(ctx, grad):
        both = grad.new_zeros(*grad.shape, 2)
        sine_backward(grad, *ctx.saved_tensors, both[..., 1], 1.0)
        return both.sum(-1)


def test_a_custom_op_may_write_to_an_argument():
    model = Around(lambda self, h: Sine.apply(h))
    assert_parity(model, FSDP, batch())
    shardfx.register_rule(sine, "... -> ...")
    shardfx.register_rule(sine_backward, "..., ..., ... -> ..., ...")
    varying = Varying(model, DP).seen(batch(4, 5))
    for ours in (varying.check(batch(6, 7)), varying.check(batch(4, 9))):
        assert {it.kind for it in ours.plan.collectives()} == {"all_reduce"}
        check_user_rules(ours.partition.request.trace.graph, CPU)
    assert len(varying.steps) == 1


class Positive(Function):
    @staticmethod
    def forward(ctx, x, *others):
        return (x > 0).nonzero()


class Clamp(Function):
    @staticmethod
    def forward(ctx, x):
        raw(x)[raw(x) > 100] = 100
        return x * 2


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda self, h: h + Clamp.apply(h.detach() * 1e4), "Clamp overwrote an argument"),
        (lambda self, h: h + Positive.apply(h.detach()).sum(), "Positive returned .* trial runs predicted"),
        (lambda self, h: Positive.apply(h, self.first), "depends on the values"),
        (lambda self, h: Norm.apply(h, self.scale[:2], 0.1), "Norm cannot be traced, and failed on sample"),
        (
            lambda self, h: torch.autograd.grad(Gate.apply(h + 1, h + 2).sum(), h, create_graph=True)[0],
            "differentiates the backward of Gate",
        ),
    ],
)
def test_what_a_kernel_op_cannot_do_is_an_error(middle, message):
    with pytest.raises(Exception, match=message):
        run(Around(middle), "mesh dp=1", batch())


def train_beside_ddp():
    model = Net()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    sharded = shardfx.compile(model, FSDP, local_inputs=True, autograd=True, strict=True)
    for length in (3, 5, 8):
        example = batch(2 + dist.get_rank(), length)
        for each in (ddp, sharded):
            each(**example).backward()
    torch.testing.assert_close(
        sharded.full_grads(),
        {name: it.grad for name, it in ddp.module.named_parameters()},
        rtol=1e-4,
        atol=1e-5,
    )
    return [block for block in sharded.plan.collectives() if block.role == "activation"]


def test_each_rank_runs_the_kernels_on_its_own_batch():
    assert ranks.run(2, train_beside_ddp) == [[], []]


def test_masked_scatter_keeps_the_batch_split():
    def loss(model, x, mask):
        h = model(x)
        return h.masked_scatter(mask[..., None].expand_as(h), model.weight.T.repeat(7, 1)).square().sum()

    ours = assert_parity(nn.Linear(3, 6), DP, batch() | {"mask": torch.rand(4, 5) < 0.5}, loss, strict=True)
    assert all(node.meta["shardfx"].type.shape[0] == 2 for node in calls(ours, "where"))
    assert calls(ours, "where")
