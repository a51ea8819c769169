"""The Accelerator with a spec, beside the stock one under DDP."""

import functools

import pytest
import torch

from tests.support import ranks
from tests.support.trainers import CLOSE, PADS, SPECS, collate, llama, offline, texts

pytestmark = pytest.mark.slow


def make_accelerator(spec, **options):
    offline()
    import accelerate

    from shardfx.integrations.accelerate import Accelerator

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    kind = functools.partial(Accelerator, spec=spec) if spec else accelerate.Accelerator
    return kind(cpu=True, **options)


def _train_one_epoch(spec, rows, save_to, resume_from=None):
    accelerator = make_accelerator(spec and spec + PADS, gradient_accumulation_steps=2)
    model = llama(tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model,
        optimizer,
        torch.utils.data.DataLoader(texts(16), rows, collate_fn=collate),
        # A prepared scheduler steps once for each process.
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8 ** (1 / accelerator.num_processes)),
    )
    if resume_from:
        accelerator.load_state(resume_from)
    for batch in loader:
        with accelerator.accumulate(model):
            labels = batch.pop("labels")[:, 1:]
            logits = model(**batch).logits[:, :-1]
            accelerator.backward(torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum") / rows)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(save_to)
    return dict(accelerator.get_state_dict(model))


def train_one_epoch(*args):
    return ranks.run(2, _train_one_epoch, *args, timeout=140)[0]


@pytest.mark.timeout(300)
def test_it_ends_at_the_weights_of_ddp_and_each_resumes_from_the_other(tmp_path):
    first = train_one_epoch(None, 2, tmp_path / "ddp")
    for name in ("fsdp", "tp"):
        torch.testing.assert_close(train_one_epoch(*SPECS[name], tmp_path / name), first, **CLOSE)
    second = train_one_epoch(None, 2, tmp_path / "unused", tmp_path / "fsdp")
    resumed = train_one_epoch(*SPECS["fsdp"], tmp_path / "unused", tmp_path / "ddp")
    torch.testing.assert_close(resumed, second, **CLOSE)


def _running_mean(spec):
    from accelerate import DistributedDataParallelKwargs

    handlers = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    model = make_accelerator(spec, kwargs_handlers=handlers).prepare(torch.nn.BatchNorm1d(2))
    for _ in range(2):
        model(torch.arange(6.0).view(3, 2) + torch.distributed.get_rank()).sum().backward()
    return model.module.running_mean


def test_it_follows_ddps_broadcast_buffers():
    ours, theirs = (ranks.run(2, _running_mean, spec) for spec in (SPECS["fsdp"][0], None))
    torch.testing.assert_close(ours, theirs)


def _one_shuffled_epoch(spec):
    accelerator, gathered, objects, count = make_accelerator(spec), [], [], 0
    torch.manual_seed(torch.distributed.get_rank())
    for batch in accelerator.prepare(torch.utils.data.DataLoader(range(21), 4, shuffle=True)):
        gathered += accelerator.gather_for_metrics(batch).tolist()
        objects += accelerator.gather_for_metrics(batch.tolist())
        count += len(batch)
    assert sorted(gathered) == list(range(21)) and objects == gathered
    with accelerator.split_between_processes(list(range(6))) as part:
        assert accelerator.reduce(torch.tensor(len(part)), "sum") == 6
    return gathered, count


@pytest.mark.parametrize(("name", "rows_a_rank"), [("fsdp", 12), ("tp", 21)])
def test_ranks_with_different_seeds_see_and_count_each_row_once(name, rows_a_rank):
    first, second = ranks.run(2, _one_shuffled_epoch, SPECS[name][0])
    assert first == second and first[1] == rows_a_rank
