"""Expert parallelism on real ranks."""

import pytest
import torch

import shardfx
from tests.support import parity, ranks
from tests.support.experts import EP, METHODS, moe, tensor_parallel, to_one_expert
from tests.support.training import Run, assert_same


def skewed():
    model, example, loss = moe("gpt_oss", num_hidden_layers=1)
    return to_one_expert(model), example, loss


def mixtral(seed=0):
    return moe("mixtral", num_hidden_layers=1, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["", "native"])
@pytest.mark.parametrize("make", [mixtral, skewed])
def test_the_all_to_all_trains_like_one_process(make, transport):
    parity.check(make, EP + METHODS[1], 2, transport=transport)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["", "native"])
def test_rows_of_unknown_number_are_summed_under_tensor_parallelism(transport):
    parity.check(skewed, tensor_parallel("gpt_oss") + METHODS[1], 4, transport=transport)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_inductor_compiles_around_the_experts(method):
    parity.check(mixtral, EP + method, 2, backend="inductor")


def losses_of_many_shapes(method):
    model = mixtral()[0]
    batches = [moe("mixtral", batch=batch, seq=seq)[1] for batch, seq in ((4, 7), (4, 9), (5, 6), (4, 12))]
    expected = [model(**batch).loss.detach() for batch in batches]
    sharded = shardfx.compile(model, EP + method)
    return [sharded.forward_backward(**batch) for batch in batches], expected


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_batches_whose_sizes_vary(method):
    torch.testing.assert_close(*ranks.run(2, losses_of_many_shapes, method)[0])


def train_and_save(spec, path):
    return Run(spec, mixtral).train(1).save(path).train(1).weights()


def resume(spec, path):
    return Run(spec, mixtral, seed=1).load(path).train(1).weights()


@pytest.mark.slow
def test_a_checkpoint_of_experts_on_two_ranks_resumes_on_three(tmp_path):
    expected = ranks.run(2, train_and_save, EP, tmp_path / "run")[0]
    found = ranks.run(3, resume, EP.replace("ep=2", "ep=3") + "fsdp ep", tmp_path / "run")[2]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def loaded(path):
    with shardfx.empty_weights():
        model = mixtral()[0]
    sharded = shardfx.compile(model, EP)
    shardfx.load_safetensors(path, sharded)
    return sharded.full_state_dict(), len(model.model.layers[0].mlp.experts.down_proj.to_local())


def test_each_rank_loads_its_experts_from_a_pretrained_folder(tmp_path):
    model = mixtral(seed=1)[0]
    model.save_pretrained(tmp_path)
    found = ranks.run(2, loaded, tmp_path)
    assert [count for _, count in found] == [3, 2]
    assert_same(found[1][0], model.state_dict())
