"""The recipe for Accelerate in docs/trainers.md, which is read from there."""

import re

import pytest
import torch

from tests.support import ranks
from tests.support.scripts import ROOT
from tests.support.trainers import CLOSE, PADS, SPECS, collate, llama, offline, texts

pytestmark = pytest.mark.slow


def _train(spec, rows):
    offline()
    import accelerate

    import shardfx

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, loader = llama(), torch.utils.data.DataLoader(texts(16), rows, collate_fn=collate)
    if spec:
        section = (ROOT / "docs/trainers.md").read_text().partition("## Accelerate")[2]
        names = {
            "accelerator": accelerator,
            "model": model,
            "loader": loader,
            "shardfx": shardfx,
            "torch": torch,
        }
        names |= {"spec": spec + PADS, "accelerate": accelerate}
        exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0], names)
        model, optimizer, loader = names["model"], names["optimizer"], names["loader"]
    else:
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            labels = batch.pop("labels")[:, 1:]
            logits = model(**batch).logits[:, :-1]
            accelerator.backward(torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum") / rows)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return model.full_state_dict() if spec else model.module.state_dict()


def test_the_recipe_ends_at_the_weights_of_ddp():
    expected = ranks.run(2, _train, None, 2)[0]
    for name in ("fsdp", "tp"):
        torch.testing.assert_close(ranks.run(2, _train, *SPECS[name])[0], dict(expected), **CLOSE)
