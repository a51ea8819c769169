"""`unsharded` gives a plain model, and only with `write_back` do its edits last."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from tests.support import ranks
from tests.support.habits import FSDP, PIPELINE, X, Y, compiled, mse, network
from tests.support.models import build

SPECS = pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])


def reading(spec):
    model, sharded = compiled(spec)
    shards = list(model.parameters())
    for rank in (None, 1):
        with sharded.unsharded(rank) as whole:
            assert (whole is None) == (rank == 1 and dist.get_rank() == 0)
            if whole is not None:
                assert {type(it) for it in whole.parameters()} == {nn.Parameter}
                torch.testing.assert_close(whole(X), network()(X))
                whole[0].weight.data.zero_()
                whole[1] = nn.ReLU()
            with pytest.raises(shardfx.RunError, match="call `model`, and not `sharded`"):
                sharded(X)
    assert list(map(id, model.parameters())) == list(map(id, shards))
    torch.testing.assert_close(sharded.evaluate(X, Y), mse(network(), X, Y))


@SPECS
def test_the_model_is_plain_and_its_edits_end_with_the_block(spec):
    ranks.run(2, reading, spec)


def edit(model, seed):
    torch.manual_seed(seed)
    model[2].reset_parameters()
    model[0].bias.requires_grad_(False)


def writing(spec):
    (model, sharded), reference = compiled(spec), network()
    optimizers = [torch.optim.SGD(it.parameters(), lr=0.1) for it in (model, reference)]
    for rank in (None, 1):
        with sharded.unsharded(rank, write_back=True) as whole:
            if whole is not None:
                edit(whole, seed=7 + dist.get_rank())
        edit(reference, seed=7 + (rank or 0))
        sharded.forward_backward(X, Y)
        mse(reference, X, Y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(sharded.full_state_dict(), dict(reference.state_dict()))
    with (
        pytest.raises((KeyError, shardfx.RunError), match="mistake"),
        sharded.unsharded(write_back=True) as whole,
    ):
        whole[0] = nn.Linear(6, 9)
        if dist.get_rank():
            raise KeyError("mistake")
    with pytest.raises(shardfx.RunError, match="Leave `rank` out"), sharded.unsharded(0, True) as whole:
        if whole is not None:
            whole.append(nn.Linear(1, 1))
    torch.testing.assert_close(sharded.evaluate(X, Y), mse(reference, X, Y))


@SPECS
def test_values_are_written_back_from_one_rank_and_a_failed_block_changes_nothing(spec):
    ranks.run(2, writing, spec)


def generating_and_resizing(spec, folder):
    model, example, _ = build("gpt2", n_layer=2)
    reference, prompt = copy.deepcopy(model).eval(), example["input_ids"][:1, :3]
    sharded = shardfx.compile(model.eval(), spec, example=example)
    early = torch.optim.SGD(sharded.parameters())
    settings = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    expected = reference.generate(prompt, **settings)
    assert torch.equal(sharded.generate(prompt, **settings), expected)
    with sharded.unsharded(rank=0) as whole:
        if whole is not None:
            assert torch.equal(whole.generate(prompt, **settings), expected)
            whole.save_pretrained(folder)
            torch.testing.assert_close(
                type(model).from_pretrained(folder).state_dict(), reference.state_dict()
            )
    size = model.config.vocab_size + 3
    with sharded.unsharded(write_back=True) as whole:
        torch.manual_seed(dist.get_rank())
        whole.resize_token_embeddings(size, mean_resizing=False)
    torch.manual_seed(0)
    reference.resize_token_embeddings(size, mean_resizing=False)
    batch = {name: torch.full_like(it, size - 1) if name == "labels" else it for name, it in example.items()}
    (loss := reference(**batch).loss).backward()
    gradients = {name: it.grad for name, it in reference.named_parameters()}
    torch.testing.assert_close((sharded.forward_backward(**batch), sharded.full_grads()), (loss, gradients))
    assert model.lm_head.weight is model.transformer.wte.weight
    with pytest.raises(shardfx.RunError, match="Make the optimizer afterwards"):
        early.step()


@pytest.mark.parametrize(
    "spec", [FSDP, pytest.param(PIPELINE, marks=pytest.mark.slow)], ids=["fsdp", "pipeline"]
)
def test_a_language_model_generates_saves_and_trains_on_with_more_tokens(spec, tmp_path):
    ranks.run(2, generating_and_resizing, spec, tmp_path)


def merging():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(network(), LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
    expected = model(X)
    _, sharded = compiled(FSDP, model)
    for write_back in (False, True):
        with sharded.unsharded(write_back=write_back) as whole:
            torch.testing.assert_close(whole.merge_and_unload()(X), expected)
        assert any("lora" in name for name in sharded.state_dict()) != write_back
        sharded.requires_grad_(True)
        torch.testing.assert_close(sharded(X), expected)


@pytest.mark.slow
def test_an_adapter_is_merged_for_the_block_or_for_good():
    ranks.run(2, merging)
