"""Pretrained models on real ranks against one process. They download weights: `make test-pretrained`."""

import pydoc_data.topics

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardfx
from tests.support import parity, ranks
from tests.support.specs import DP, SCHEDULES, TP

pytestmark = [pytest.mark.pretrained, pytest.mark.timeout(900)]


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = pydoc_data.topics.topics["assignment"][:2000]
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :64].view(4, 16)
    labels = ids.clone()
    labels[0, 3:] = -100
    return model, {"input_ids": ids, "labels": labels}


def worst_errors(name, spec):
    """On rank 0, for each of two steps: the relative error of the loss, and the largest of any gradient."""
    model, batch = load(name)
    alone = load(name)[0] if dist.get_rank() == 0 else None
    sharded = shardfx.compile(model, spec, example=batch)
    optimizers = [torch.optim.SGD(it.parameters(), lr=1e-3) for it in (sharded, alone) if it is not None]
    errors = []
    for _ in range(2):
        loss, grads = sharded.forward_backward(**batch), sharded.full_grads(rank=0)
        if alone is not None:
            expected = alone(**batch).loss
            expected.backward()
            worst = max((grads[key] - it).norm() / it.norm() for key, it in parity.gradients(alone).items())
            errors.append((abs(loss.item() / expected.item() - 1), worst.item()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return errors


def check(name, spec, world_size):
    errors = ranks.run(world_size, worst_errors, name, spec, timeout=800)[0]
    print(errors)
    assert len(errors) == 2
    assert all(loss < 1e-5 and gradient < 1e-3 for loss, gradient in errors)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_distilgpt2_under_each_schedule(schedule):
    check("distilbert/distilgpt2", f"mesh pp=2\nmicrobatches 4\npipeline pp schedule={schedule}", 2)


def test_distilgpt2_under_a_pipeline_of_fsdp_and_tensor_parallel_stages():
    spec = f"mesh pp=2 dp=2 tp=2\n{DP}{TP['gpt2']}fsdp dp\nmicrobatches 2\npipeline pp"
    check("distilbert/distilgpt2", spec, 8)


def test_smollm2_with_nine_heads_and_three_kv_heads_under_fsdp_and_tensor_parallel():
    check("HuggingFaceTB/SmolLM2-135M-Instruct", f"mesh dp=2 tp=2\n{DP}{TP['llama']}fsdp dp", 4)
