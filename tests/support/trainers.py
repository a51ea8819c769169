"""A tiny language model and rows of many lengths, for the tests of trainers."""

import os

import torch

from tests.support.models import VOCABULARY, build
from tests.support.specs import DP, TP

# With the rows of a data shard, so that each has the global batch of two DDP ranks with two rows each.
SPECS = {
    "fsdp": (f"mesh dp=2\n{DP}fsdp dp", 2),
    "tp": (f"mesh tp=2\n{TP['llama']}", 4),
    "pipeline": ("mesh pp=2\nmicrobatches 2\npipeline pp", 4),
}
# With these, a run compiles for one length, which keeps the tests short.
PADS = "\npad {input_ids,attention_mask} 0 multiple=12"
LABEL_PADS = "\npad labels -100 multiple=12"
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


class Killed(Exception):
    pass


def offline():
    """Call it first on a rank: these libraries report their use to a server."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", CI="1")


def llama(**config):
    return build("llama", attention_bias=False, use_cache=False, **config)[0]


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [
        {"input_ids": torch.randint(3, VOCABULARY, (it,), generator=generator).tolist()} for it in lengths
    ]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}
