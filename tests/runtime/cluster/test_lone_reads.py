"""One rank may read and save alone, wherever the others are."""

import atexit
import copy
import gc
import io
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardfx
from shardfx.runtime.cluster import consistency
from shardfx.runtime.model import reading_methods
from shardfx.runtime.model.reads import TensorRead
from shardfx.runtime.model.sharding import Sharding
from tests.support import ranks
from tests.support.habits import DDP, FSDP, FSDP_TP, PIPELINE, X, Y, compiled, mse, network, values
from tests.support.models import build

PER_RANK = {"local_inputs": True, "autograd": True, "loss": None, "example": None}


def trained(spec):
    """Return a sharded model and a plain one after a step, each with its optimizer."""
    (model, sharded), reference = compiled(spec), network()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, reference)]
    sharded.forward_backward(X, Y)
    mse(reference, X, Y).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return sharded, optimizers[0], reference, optimizers[1]


def checkpoint(model, optimizer):
    return {"model": model.state_dict(), "state": optimizer.state_dict()["state"]}


def assert_saves(path, state, expected):
    torch.save(state, path)
    loaded = torch.load(path, weights_only=True)
    assert {type(tensor) for tensor in loaded["model"].values()} == {torch.Tensor}
    assert_close(loaded, expected)


def saving_while_the_others_wait(spec, reader, folder):
    sharded, optimizer, *reference = trained(spec)
    group = dist.new_group()
    waits = [
        lambda: sharded.evaluate(X, Y),
        lambda: sharded.get_parameter("0.weight").norm(),
        dist.barrier,
        lambda: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(),
    ]
    for wait in waits:
        if dist.get_rank() == reader:
            assert_saves(folder / "a.pt", checkpoint(sharded, optimizer), checkpoint(*reference))
        wait()
    # What is loaded has no history that tells a weight from its moments.
    shardfx.save(folder / "sharded", sharded, optimizer)
    shardfx.load(folder / "sharded", sharded, optimizer)
    if dist.get_rank() == reader:
        assert_saves(folder / "a.pt", checkpoint(sharded, optimizer), checkpoint(*reference))


@pytest.mark.parametrize(
    ("size", "spec", "reader"),
    [(2, FSDP, 0), (2, PIPELINE, 1), pytest.param(4, FSDP_TP, 2, marks=pytest.mark.slow)],
    ids=["fsdp", "pipeline", "fsdp-tp"],
)
def test_one_rank_saves_full_tensors_while_the_others_step_or_wait(size, spec, reader, tmp_path):
    ranks.run(size, saving_while_the_others_wait, spec, reader, tmp_path)


def saving_last(folder, destroys):
    def main():
        sharded, optimizer, *reference = trained(FSDP)
        rank = dist.get_rank()
        for is_last in (False, True):
            if rank == 0:
                time.sleep(0.2)
                assert_saves(folder / "a.pt", checkpoint(sharded, optimizer), checkpoint(*reference))
            if destroys and not is_last:
                dist.destroy_process_group()

    with mock.patch.object(atexit, "register") as register:
        main()
    gc.collect()
    for call in register.call_args_list:  # which these processes would skip
        if call.args[0].__module__.startswith("shardfx"):
            call.args[0]()


@pytest.mark.parametrize("destroys", [False, True])
def test_ranks_at_their_exit_stay_until_the_save_is_done(destroys, tmp_path):
    outcomes = ranks.launch(2, saving_last, tmp_path, destroys, timeout=60)
    assert [(outcome.traceback, outcome.exit_code) for outcome in outcomes] == [("", 0)] * 2


def reading():
    sharded, _, reference, _ = trained(FSDP)
    average = copy.deepcopy(sharded.module)
    reads = [
        lambda weight: weight.norm().item(),
        lambda weight: weight.abs().mul(2).mean().item(),
        lambda weight: weight[2:7].tolist(),
        lambda weight: pickle.loads(pickle.dumps(weight.detach().cpu().half())),
        lambda weight: X @ weight.T,
        lambda weight: torch.nn.functional.scaled_dot_product_attention(*[weight[None, None]] * 3).tolist(),
    ]
    for model in (sharded.module, average) if dist.get_rank() == 0 else ():
        for read in reads:
            assert_close(read(model[0].weight), read(reference[0].weight))
    sharded.forward_backward(X, Y)


def test_one_rank_reads_weights_copies_and_what_it_computed_from_them():
    ranks.run(2, reading)


def saving_too_late(path):
    sharded, optimizer, *_ = trained(FSDP)
    sharded.forward_backward(X, Y)
    if dist.get_rank() == 0:
        with pytest.raises(shardfx.RunError, match=r"0\.weight, and rank 1 cannot send.*optimizer\.step"):
            torch.save(sharded.state_dict(), path)
        with pytest.raises(shardfx.RunError, match="rank 1 cannot send"):
            torch.save(optimizer.state_dict(), path)
    optimizer.step()
    sharded.forward_backward(X, Y)


def saving_before_the_update(path):
    (model, sharded), reference = compiled(FSDP, **PER_RANK), network()
    optimizers = {each: torch.optim.Adam(each.parameters()) for each in (sharded, reference)}

    def assign(model):
        for weight in model.parameters():
            weight.data = weight.data - weight.grad

    updates = [
        lambda model: optimizers[model].step(),
        lambda model: [weight.data.sub_(weight.grad) for weight in model.parameters()],
        assign,
    ]
    for update in updates:
        for each in optimizers:
            each.zero_grad()
            mse(each, X, Y).backward()
        if dist.get_rank() == 0:
            torch.save(model, path)
            assert_close(torch.load(path, weights_only=False).state_dict(), reference.state_dict())
        for each in optimizers:
            update(each)
    mse(sharded, X, Y).backward()
    with mock.patch.object(consistency, "_shift", wraps=consistency._shift) as messages:
        for update in updates:
            update(sharded)
    return messages.call_count


def test_the_update_after_a_backward_waits_in_one_round_for_a_rank_that_saves(tmp_path):
    assert ranks.run(2, saving_before_the_update, tmp_path / "model.pt") == [1, 1]


def updating_replicas():
    _, sharded = compiled(DDP, **PER_RANK)
    mse(sharded, X, Y).backward()
    with mock.patch.object(consistency, "_shift", wraps=consistency._shift) as messages:
        torch.optim.Adam(sharded.parameters()).step()
    return messages.call_count


def test_without_shards_the_update_waits_for_no_rank():
    assert ranks.run(2, updating_replicas) == [0, 0]


def updating_while_the_other_leaves():
    _, sharded = compiled(FSDP, **PER_RANK)
    mse(sharded, X, Y).backward()
    reads = sharded._world.reads
    if dist.get_rank() == 0:
        reads.before_update()
        assert_close(sharded.module[0].weight.full_tensor(), network()[0].weight)
    reads.leave("exit")
    return reads.last_served > 0


def test_a_rank_at_its_exit_stays_for_one_that_updates_and_then_reads():
    assert ranks.run(2, updating_while_the_other_leaves) == [True, True]


def saving_again_before_the_update(path):
    sharded, optimizer, *reference = trained(FSDP)
    for next_line in (lambda: sharded.forward_backward(X, Y), optimizer.step):
        if dist.get_rank() == 0:
            assert_saves(path, checkpoint(sharded, optimizer), checkpoint(*reference))
        next_line()


def test_after_forward_backward_the_update_waits_once_a_rank_has_read_alone(tmp_path):
    ranks.run(2, saving_again_before_the_update, tmp_path / "model.pt")


def saving_after_a_peer_has_died(path):
    sharded, *_ = trained(FSDP)
    if dist.get_rank() == 1:
        sharded._world.control.breaker.disconnect()
    else:
        torch.save(sharded.state_dict(), path)


def test_a_save_that_cannot_be_served_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.pt").write_text("the old checkpoint")
    ranks.run(2, saving_too_late, path)
    assert type(ranks.launch(2, saving_after_a_peer_has_died, path, timeout=60)[0].error) is shardfx.RunError
    assert path.read_text() == "the old checkpoint"


def train(models, steps=2):
    for model, optimizer in models * steps:
        model.forward_backward(X, Y) if hasattr(model, "forward_backward") else mse(model, X, Y).backward()
        optimizer.step()
        optimizer.zero_grad()


def keeping_copies(path):
    sharded, optimizer, reference, plain_optimizer = trained(FSDP)
    models = [(sharded, optimizer), (reference, plain_optimizer)]
    ways = [
        lambda model, optimizer: copy.deepcopy(checkpoint(model, optimizer)),
        lambda model, _: {"model": {name: p.detach().cpu().clone() for name, p in model.named_parameters()}},
    ]
    if is_first := dist.get_rank() == 0:
        copies = [[way(*pair) for pair in models] for way in ways]
        averages = [copy.deepcopy(model) for model in (sharded.module, reference)]
    for _ in range(2):
        train(models, 1)
        for average, (model, _) in zip(averages, models, strict=True) if is_first else ():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.detach().lerp_(weight.detach(), 0.5)
    if is_first:
        copies.append([{"model": {k: v.double() for k, v in each["model"].items()}} for each in copies[0]])
        for pair in [*copies, [{"model": average.state_dict()} for average in averages]]:
            assert_saves(path, *pair)
        copies[1][0]["model"]["0.weight"].mul_(2)
    with pytest.raises(shardfx.RunError, match=r"Only rank 0 has this copy .* 0\.weight.*mul_\(2\)"):
        train(models)
    sharded.forward_backward(X, Y)
    copies = sharded.module[0].weight.detach().clone() if is_first else None
    optimizer.step()
    with pytest.raises(shardfx.RunError, match=r"Only rank 0 copied 0\.weight"):
        train(models)


def test_copies_that_one_rank_made_keep_their_values_while_training_goes_on(tmp_path):
    ranks.run(2, keeping_copies, tmp_path / "best.pt")


def keeping_what_the_others_free(path):
    sharded, optimizer, *reference = trained(FSDP)
    expected, is_first = checkpoint(*reference), dist.get_rank() == 0
    best = copy.deepcopy(checkpoint(sharded, optimizer))
    memory = weakref.ref(best["model"]["0.weight"].to_local().untyped_storage())
    train([(sharded, optimizer)])
    best = best if is_first else None
    for _ in range(2):
        if is_first:
            assert_saves(path, best, expected)
        dist.barrier()
        train([(sharded, optimizer)])
    return memory() is None


def test_a_copy_that_the_other_ranks_have_freed_is_saved_and_their_memory_is_released(tmp_path):
    assert ranks.run(2, keeping_what_the_others_free, tmp_path / "best.pt") == [False, True]


def copying_between_two_loads(folder):
    (model, sharded), is_first = compiled(FSDP), dist.get_rank() == 0
    for value in (1, 2):
        torch.nn.init.constant_(model[0].weight, value)
        shardfx.save(folder / str(value), sharded)
    shardfx.load(folder / "1", sharded)
    first = model[0].weight.detach().clone() if is_first else None
    shardfx.load(folder / "2", sharded)
    if is_first:
        assert first.full_tensor().eq(1).all()
    with torch.no_grad():
        model[0].weight.copy_(values(9, 6))
        second = model[0].weight.clone() if is_first else None
        model[0].weight.copy_(values(9, 6, seed=2))
    if is_first:
        with pytest.raises(shardfx.RunError, match="rank 1 cannot send"):
            second.full_tensor()


def test_a_copy_never_gets_the_other_ranks_shards_from_a_later_load(tmp_path):
    ranks.run(2, copying_between_two_loads, tmp_path)


def saving_in_a_thread(path):
    sharded, optimizer, *reference = trained(FSDP)
    models = [(sharded, optimizer), tuple(reference)]
    for copiers, waits in [({0}, False), ({0, 1}, False), ({0, 1}, True), (set(), True)]:
        expected = copy.deepcopy(checkpoint(*reference))
        state = checkpoint(sharded, optimizer)
        state = copy.deepcopy(state) if dist.get_rank() in copiers else state
        thread = threading.Thread(
            target=torch.save, args=(state, path) if dist.get_rank() == 0 else (0, io.BytesIO())
        )
        del state
        thread.start()
        if waits:
            thread.join()
        train(models)
        thread.join()
        dist.barrier()
        assert_close(torch.load(path), expected)
        dist.barrier()
    if dist.get_rank() == 0:
        with ThreadPoolExecutor() as pool:
            pickled = pool.submit(pickle.dumps, sharded.state_dict()).result()
        assert_close(pickle.loads(pickled), reference[0].state_dict())


def test_a_background_thread_saves_while_training_goes_on(tmp_path):
    ranks.run(2, saving_in_a_thread, tmp_path / "a.pt")


def saving_tied_weights(path):
    model, _, _ = build("gpt2", n_layer=1)
    shardfx.compile(model, FSDP, **PER_RANK)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), path)
        loaded = torch.load(path)
        assert loaded["lm_head.weight"].data_ptr() == loaded["transformer.wte.weight"].data_ptr()
    dist.barrier()


def test_tied_weights_are_saved_once(tmp_path):
    ranks.run(2, saving_tied_weights, tmp_path / "a.pt")


def evaluating(spec):
    (_, sharded), reference = compiled(spec, **PER_RANK), network()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (sharded, reference)]
    with mock.patch.object(TensorRead, "collect", autospec=True, side_effect=TensorRead.collect) as fetches:
        for _ in range(2):
            with torch.no_grad():
                for seed in range(3 if dist.get_rank() == 0 else 1):
                    assert_close(sharded(values(4, 6, seed=seed)), reference(values(4, 6, seed=seed)))
            dist.barrier()
            for model, optimizer in zip((sharded, reference), optimizers, strict=True):
                mse(model, X, Y).backward()
                optimizer.step()
                optimizer.zero_grad()
    sharded_count = sum(not parameter.sharding.replicated for parameter in sharded.parameters())
    assert fetches.call_count == (2 * sharded_count if dist.get_rank() == 0 else 0)


@pytest.mark.parametrize("spec", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_a_rank_evaluates_more_batches_than_the_others_with_one_fetch_of_the_weights(spec):
    ranks.run(2, evaluating, spec)


def evaluating_in_bf16():
    model = torch.nn.Sequential(*network(), torch.nn.RMSNorm(1))
    torch.nn.init.constant_(model[-1].weight, 1.003)  # which bf16 rounds
    _, sharded = compiled(FSDP + "\nprecision compute=bf16 params=bf16", model, **PER_RANK)
    with torch.no_grad():
        together = sharded(X)
        if dist.get_rank() == 0:
            assert_close(sharded(X), together, rtol=0, atol=0)
    dist.barrier()
    return together.dtype


def test_a_rank_that_evaluates_alone_follows_the_spec_s_precision():
    assert ranks.run(2, evaluating_in_bf16) == [torch.bfloat16] * 2


def generating(folder):
    model, example, _ = build("gpt2", n_layer=1)
    reference, prompt, rank = copy.deepcopy(model).eval(), example["input_ids"][:1, :3], dist.get_rank()
    shardfx.compile(model.eval(), FSDP, **PER_RANK)
    settings = {"max_new_tokens": 2 + 2 * rank, "do_sample": False, "pad_token_id": 0}
    expected = reference.generate(prompt, **settings)
    with mock.patch.object(Sharding, "gather", autospec=True, side_effect=Sharding.gather) as gathers:
        assert torch.equal(model.generate(prompt, **settings), expected)
    assert gathers.call_count == sum(not parameter.sharding.replicated for parameter in model.parameters())
    with mock.patch.object(reading_methods, "_HOST_FRACTION", 0):  # so that the weights do not fit
        assert torch.equal(model.generate(prompt, **settings), expected)
    dist.barrier()
    if rank == 0:
        assert torch.equal(model.generate(prompt, **settings), expected)
        model.save_pretrained(folder / "a")
        model.save_pretrained(folder / "b", state_dict=model.state_dict())
        for name in "ab":
            assert_close(type(model).from_pretrained(folder / name).state_dict(), reference.state_dict())


def test_generate_gathers_once_and_may_stop_early_or_run_on_one_rank_like_save_pretrained(tmp_path):
    ranks.run(2, generating, tmp_path)


class Sampler(torch.nn.Linear):
    def generate(self, x, write=None):
        if write:
            write(self.bias)
        return self(x)


def generating_with_side_effects():
    reference = Sampler(6, 4)
    model, _ = compiled(FSDP, copy.deepcopy(reference), **PER_RANK)
    for each in (model, reference):
        each.generate(X).square().sum().backward()
    assert_close(model.weight.grad.full_tensor(), reference.weight.grad)
    for write in (
        lambda bias: bias.detach().zero_(),
        lambda bias: bias[0].data.zero_(),
        lambda bias: setattr(bias, "data", bias.data * 2),
    ):
        with pytest.raises(shardfx.RunError, match="generate wrote to bias"):
            model.generate(X, write)
    assert_close(pickle.loads(pickle.dumps(model)).generate(X), reference(X))


def test_generate_passes_gradients_on_and_refuses_a_write_that_would_be_lost():
    ranks.run(2, generating_with_side_effects)
