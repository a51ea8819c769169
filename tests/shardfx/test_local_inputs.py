"""Each rank loads its own rows, and the numbers are one process's on their union."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import shardfx
from tests.support import parity, ranks
from tests.support.models import build

FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n"
FSDP_TP = "mesh tp=2 dp=2\ninput ** (dp, ...)\nfsdp dp\nparam **.up.* (tp, ...)\nparam **.down.weight (_, tp)"
PIPELINE = "mesh pp=2 dp=2\ninput ** (dp, ...)\nmicrobatches 2\npipeline pp"


def train(model, step, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        losses.append(step(**batch).detach())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def train_reference(model, batches):
    def step(**batch):
        (loss := model(**batch)).backward()
        return loss

    return train(model, step, batches), dict(model.state_dict())


def train_both(spec, loader_of):
    """`loader_of(rows, index, count)` gives the batches of one split."""
    model, data, _ = build("mlp", batch=10, depth=1)
    reference = copy.deepcopy(model)
    rows = [{name: tensor[row] for name, tensor in data.items()} for row in range(10)]
    sharded = shardfx.compile(model, spec, local_inputs=True, example=default_collate(rows[:2]))
    index, count = sharded.data_shard
    losses = train(sharded, sharded.forward_backward, sharded.join(loader_of(rows, index, count)))
    splits = [list(loader_of(rows, split, count)) for split in range(count)]
    unions = [
        {name: torch.cat([split[step][name] for split in splits if step < len(split)]) for name in data}
        for step in range(max(map(len, splits)))
    ]
    parity.assert_close((losses, sharded.full_state_dict()), train_reference(reference, unions))
    return sharded.data_shard


def sampled(rows, index, count):
    return DataLoader(rows, batch_size=2, sampler=DistributedSampler(rows, count, index, seed=3))


def uneven(rows, index, count):
    """Batches of 3, 3 and 1 rows on the first split, of 2 and 1 on the second, and none on a third."""
    batches = DataLoader([rows[:7], rows[7:], []][index], batch_size=3 - index)
    return [
        {name: tensor[:, : 7 - step] for name, tensor in batch.items()} for step, batch in enumerate(batches)
    ]


def test_a_distributed_sampler_over_data_shard_matches_one_process():
    assert ranks.run(4, train_both, FSDP_TP, sampled) == [(0, 2), (1, 2), (0, 2), (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "spec"), [(3, FSDP), (4, PIPELINE)], ids=["fsdp", "pipeline"])
def test_ranks_with_different_numbers_of_rows_and_batches_match_one_process(world_size, spec):
    ranks.run(world_size, train_both, spec, uneven)


def collated(side):
    """Each rank pads its own rows, and has a length of its own at each step."""
    model, data, _ = build("mlp", batch=5, depth=1)
    reference, rank = copy.deepcopy(model), dist.get_rank()
    spec = FSDP + f"pad ** 0 side={side} multiple=2\npad labels -100 side={side} multiple=2"
    rows, steps = [slice(0, 3), slice(3, 5)], [(5, 3), (2, 4), (3, 3)]

    def own(rank, lengths):
        return {name: tensor[rows[rank], : lengths[rank]] for name, tensor in data.items()}

    def union(lengths):
        parts = {name: [] for name in data}
        for split, length in enumerate(lengths):
            margins = (0, max(lengths) + max(lengths) % 2 - length)[:: 1 if side == "right" else -1]
            for name, tensor in own(split, lengths).items():
                parts[name].append(functional.pad(tensor, margins, value=-100 * (name == "labels")))
        return {name: torch.cat(tensors) for name, tensors in parts.items()}

    sharded = shardfx.compile(model, spec, local_inputs=True, example=own(rank, steps[0]))
    losses = train(sharded, sharded.forward_backward, [own(rank, lengths) for lengths in steps])
    parity.assert_close((losses, sharded.full_state_dict()), train_reference(reference, map(union, steps)))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["right", "left"])
def test_ranks_with_lengths_of_their_own_match_one_process_on_the_padded_batch(side):
    ranks.run(2, collated, side)


def weighted(model, x, y, class_weights):
    return functional.cross_entropy(model(x), y, class_weights)


def join_tuples():
    model, x, y, weights = nn.Linear(4, 3), torch.randn(5, 4), torch.tensor([0, 1, 2, 1, 0]), torch.rand(3)
    logits = model(x)
    expected = [weighted(model, x[rows], y[rows], weights) for rows in (slice(0, 3), slice(3, 5))]
    spec = "mesh dp=2\ninput x (dp, _)\ninput class_weights (_)"
    sharded = shardfx.compile(model, spec, loss=weighted, local_inputs=True)
    own = [slice(1, 3), slice(3, 5)] if dist.get_rank() else [slice(0, 1)]
    batches = sharded.join((x[rows], y[rows], weights) for rows in own)
    parity.assert_close([sharded.evaluate(*batch) for batch in batches], expected)
    parity.assert_close(sharded(x[own[0]]), logits[:3])


def test_inputs_are_local_unless_the_spec_replicates_their_rows():
    ranks.run(2, join_tuples)


def misuse():
    model, example, _ = build("mlp", depth=1)
    sharded, rank = shardfx.compile(model, FSDP_TP, local_inputs=True), dist.get_rank()
    messages = []
    for rows, columns in [
        (slice(2), slice(7 - rank % 2)),
        (slice(1 + rank), slice(7)),
        (slice(rank, rank + 1), slice(7)),
    ]:
        with pytest.raises(shardfx.RunError) as raised:
            sharded.forward_backward(**{name: tensor[rows, columns] for name, tensor in example.items()})
        messages.append(str(raised.value))
    return messages


def test_only_dim_0_may_differ_and_only_between_splits():
    for lengths, rows, data in ranks.run(4, misuse):
        assert "input labels: int64[rows, 7] on ranks 0, 2; int64[rows, 6] on ranks 1, 3" in lengths
        assert lengths.endswith("\n    pad input_ids 0\n    pad labels -100")
        assert "int64[1, 7] on rank 0; int64[3, 7] on rank 2" in rows
        assert "ranks of data shard 0 passed different data" in data and "data_shard" in data
