"""A background save copies the state from the device without making the host wait."""

import torch

import shardfx
from tests.cuda.calls import logged
from tests.support import ranks
from tests.support.habits import FSDP, X, Y, compiled


def save_in_the_background(folder):
    model, sharded = compiled(FSDP)
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(sharded.parameters(), fused=True)
    sharded.forward_backward(X, Y)
    optimizer.step()
    for state in optimizer.state.values():  # null devices copy, but do not compute
        state["step"].copy_(torch.ones(()))
    extra = {"loss": torch.tensor([1.5]).cuda()}
    shard_bytes = sum(
        parameter.to_local().nbytes for parameter in model.parameters() if parameter.requires_grad
    )
    for _ in range(2):
        with logged() as calls:
            shardfx.save(folder, sharded, optimizer, extra, background=True, frozen=False).wait()
        assert not calls.of("sync") and not calls.of("copy", "pageable") and not calls.of("nccl")
        assert sum(call.nbytes for call in calls.of("copy", "device to pinned")) >= 3 * shard_bytes > 0
    return shardfx.load(folder, sharded, optimizer, check_frozen=False)["loss"].item()


def test_a_background_save_never_waits_for_the_device(tmp_path):
    assert ranks.run(2, save_in_the_background, tmp_path) == [1.5] * 2
