"""Programs whose loss is outside the graph, on simulated ranks."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Port
from shardfx.plans import Plan
from shardfx.runtime.execute.in_process import simulate
from tests.support.models import Block, build
from tests.support.simulated import KEY, compile_call
from tests.support.specs import DP, TP

FSDP = f"mesh dp=2\n{DP}fsdp dp"
PIPELINE = f"mesh pp=2 dp=2\n{DP}microbatches 2\npipeline pp"


class Heads(nn.Module):
    """With five rows, `scale` is as long as the batch."""

    ROW_DIMS = (0, 1, 0, None, None)

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Block(6, 10, 0.0), Block(6, 10, 0.0))
        self.first, self.second, self.scale = nn.Linear(6, 4), nn.Linear(6, 3), nn.Parameter(torch.rand(5))

    def forward(self, x):
        x = self.layers(x)
        first = self.first(x)
        return first, self.second(x).transpose(0, 1), x.flatten(0, 1), first.square().mean(), self.scale.exp()


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5))

    def forward(self, x, y):
        left, right = self.layers(torch.cat([x, y])).chunk(2)
        return left * right, self.layers(x)


def check(model, spec, example, row_dims, used, rows=None, results_of=tuple, reference=None):
    """Each data shard's loss weighs the results `used` in its own way. Gives the plan."""
    by_input = rows and dict.fromkeys(example, rows)
    compiler, compiled = compile_call(model, spec, example, None, "autograd", by_input, autograd=True)
    compiled = compiler.compile(replace(compiled.request, used=frozenset(used)))
    mesh, storage, shards = compiler.mesh, compiled.storage, range(len(rows or [0]))
    programs = [compiler.program(compiled, rank) for rank in range(mesh.world_size)]

    def own(tensor, dim, shard):
        if dim is None or not rows:
            return tensor
        return tensor.split([count * tensor.shape[dim] // sum(rows) for count in rows], dim)[shard]

    eager, inputs = copy.deepcopy(model), copy.deepcopy(example)
    results = results_of(reference(eager, **inputs) if reference else eager(**inputs))
    expected = [[own(it, dim, shard) for it, dim in zip(results, row_dims, strict=True)] for shard in shards]
    weights = [{at: torch.randn_like(expected[shard][at]) for at in used} for shard in shards]
    losses = [sum((expected[shard][at] * weights[shard][at]).sum() for at in used) for shard in shards]
    (sum(losses) / len(losses)).backward()

    def shard_of(rank):
        return mesh.index(compiler.spec.data_axes, mesh.coordinates(rank)) if rows else 0

    def value(port, rank):
        if port.kind == "result_grad":
            weight = weights[shard_of(rank)][int(port.name)]
            return weight[None] if rows and row_dims[int(port.name)] is None else weight
        if port.kind == "param":
            return model.get_parameter(port.name)[storage[port.name].region(mesh, rank)]
        if port.kind == "input":
            return own(example[port.name], 0, shard_of(rank))
        return {"key": KEY, **dict(model.named_buffers()), **compiled.request.trace.constants}[port.name]

    given = [{port: value(port, it.rank).detach().contiguous() for port in it.given} for it in programs]
    for rank, found in enumerate(simulate(programs, given)):
        wanted = {Port("result", str(at)): it for at, it in enumerate(expected[shard_of(rank)])}
        for name, parameter in eager.named_parameters():
            if parameter.grad is not None and (region := storage[name].region(mesh, rank)):
                wanted[Port("grad", name)] = parameter.grad[region]
        for name, tensor in inputs.items():
            if tensor.grad is not None:
                wanted[Port("input_grad", name)] = own(tensor.grad, 0, shard_of(rank)) * len(shards)
        found = {port: it for port, it in found.items() if port.kind != "buffer"}
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    return Plan(compiled)


def features(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize("used", [[0, 1, 2, 3, 4], [1], [3]], ids=str)
@pytest.mark.parametrize(
    ("spec", "rows"),
    [
        (FSDP, None),
        (FSDP, (3, 2)),
        (FSDP, (5, 0)),
        (f"mesh dp=2 tp=2\n{DP}{TP['mlp']}param first.weight (tp, _)", (1, 4)),
        (f"mesh dp=2\n{DP}output layers.1 (_, ...)", (3, 2)),
        (PIPELINE, (3, 2)),
        (PIPELINE + " schedule=zero_bubble", None),
    ],
)
@pytest.mark.slow
def test_results_and_gradients_are_those_of_the_mean_of_the_shards_losses(spec, rows, used):
    check(Heads(), spec, {"x": features(5, 3, 6)}, Heads.ROW_DIMS, used, rows)


def test_rows_are_found_again_after_ops_that_mix_them():
    check(Siamese(), FSDP, {"x": features(5, 6), "y": features(5, 6)}, (0, 0), [0, 1], (2, 3))


def test_inexact_microbatches_join_rows_and_average_the_rest():
    def in_pieces(model, x):
        pieces = zip(*map(model, x.tensor_split(2)), strict=True)
        return [torch.cat(it) if it[0].dim() else sum(it) / 2 for it in pieces]

    class Normed(nn.Sequential):
        def forward(self, x):
            return (y := super().forward(x)), y.square().mean()

    model = Normed(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 4))
    spec = f"mesh dp=2\n{DP}microbatches 2 exact=false"
    check(model, spec, {"x": features(7, 6)}, (0, None), [0, 1], (4, 3), reference=in_pieces)


@pytest.mark.parametrize("used", [[0], [1]], ids=["loss", "logits"])
def test_a_language_model_reduces_only_gradients_and_scalars_in_backward(used):
    model, example, _ = build("llama", batch=4, use_cache=False)
    plan = check(model, f"mesh dp=2\n{DP}", example, (None, 0), used, (2, 2), lambda it: it.to_tuple())
    assert all(it.params or it.sent_bytes <= 16 for it in plan.collectives())


def test_an_unused_result_costs_no_backward_work():
    example = {"x": torch.randn(4, 3, 6)}
    both, first = (check(Heads(), FSDP, example, Heads.ROW_DIMS, used, (2, 2)) for used in ([0, 1], [0]))
    # Two products of a rank's six tokens, for the input and the weight of `second`.
    assert both.flops() - first.flops() == 2 * (2 * 6 * 6 * 3)
    assert not any("second.weight" in it.params for it in first.collectives() if it.phase == "backward")


def test_an_op_with_one_used_result_of_two_gets_zeros_for_the_other():
    class Halves(nn.Linear):
        def forward(self, x):
            return super().forward(x).chunk(2, dim=1)

    check(Halves(6, 4), FSDP, {"x": features(5, 6)}, (0, 0), [1], (3, 2))


def test_a_buffer_that_backward_changes_is_refused():
    class Checkpointed(nn.BatchNorm1d):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=True)

    with pytest.raises(CompileError, match=r"backward pass changes the buffer running_mean"):
        compile_call(Checkpointed(6), FSDP, {"x": features(4, 6)}, None, "autograd", autograd=True)
