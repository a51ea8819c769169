"""A plan's bytes, held to what real ranks send and hold."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardfx
from tests.support import ranks
from tests.support.models import build
from tests.support.specs import TP

DATA = "input ** (dp, ...)\n"
SPECS = {
    "dp": f"mesh dp=2\n{DATA}",
    "fsdp": f"mesh dp=2\n{DATA}fsdp dp",
    "tp": f"mesh tp=2\n{TP['llama']}",
    "pipeline": "mesh pp=2\npipeline pp\nmicrobatches 4",
}
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "batch": 8, "seq": 16}


class LiveBytes(TorchDispatchMode):
    """The peak, after any op, of the storages that are alive."""

    def __init__(self, held):
        super().__init__()
        self.sizes, self.peak = {}, 0
        self.note(held)

    def note(self, values):
        self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor):
                storage = (value._local_tensor if isinstance(value, DTensor) else value).untyped_storage()
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        self.note(results)
        return results


def planned_and_measured(spec, sizes=SIZES):
    model, example, _ = build("llama", **sizes)
    sharded = shardfx.compile(model, spec, example=example)
    with sharded._world.recording() as log, LiveBytes([*model.parameters(), example]) as live:
        sharded.forward_backward(**example)
    plan, rank = sharded.plan, torch.distributed.get_rank()
    return {
        "sent": (sum(it.sent_bytes for it in plan.collectives(rank)), sum(it.sent_bytes for it in log)),
        "peak": (plan.peak_bytes(rank), live.peak),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_estimates_are_near_what_real_ranks_measure(name):
    for found in ranks.run(2, planned_and_measured, SPECS[name]):
        for figure, tolerance in (("sent", 0.02), ("peak", 0.10)):
            planned, measured = found[figure]
            assert measured > 0
            assert planned == pytest.approx(measured, rel=tolerance), figure


def test_what_inductor_fuses_away_takes_no_memory():
    def loss(model, x):
        y = model(x).detach()
        return ((y + 1) * (y + 2) + y).sum() * model.bias.sum()

    model, example = torch.nn.Linear(1, 256), (torch.zeros(256, 1),)
    plan = shardfx.plan(model, "mesh dp=1", example=example, loss=loss)
    eager, fused = (plan.peak_bytes(backend=it) // (4 * 256 * 256) for it in ("eager", "inductor"))
    assert (eager, fused) == (3, 1)
    with pytest.raises(shardfx.CompileError, match="no backend 'fast'"):
        plan.peak_bytes(backend="fast")
