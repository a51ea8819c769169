"""A short training run on one rank of several, for tests that save, load or fill a model."""

import contextlib
import resource
import signal

import pytest
import torch

import shardfx
from tests.support.models import build

ALONE = "mesh dp=1"
FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp"
FSDP_TP = (
    "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam **.up.weight (tp, _)\nparam **.down.weight (_, tp)\nfsdp dp"
)
PIPELINE = "mesh pp=*\nmicrobatches 2\npipeline pp"


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


class Run:
    """`seed` decides the first weights and the random ops, but not the batch."""

    def __init__(self, spec, make=None, *, seed=0, optimizer=adamw, **sizes):
        make = make or (lambda seed: build("mlp", seed=seed, **sizes))
        self.batch, (self.model, _, loss) = make(0)[1], make(seed)
        example = self.batch if "pipeline" in spec else None
        self.sharded = shardfx.compile(self.model, spec, loss=loss, example=example, seed=seed, timeout=60)
        self.optimizer = optimizer(self.sharded.parameters())

    def train(self, steps):
        for _ in range(steps):
            self.sharded.forward_backward(**self.batch)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self, path, extra=None):
        shardfx.save(path, self.sharded, self.optimizer, extra)
        return self

    def load(self, path):
        self.extra = shardfx.load(path, self.sharded, self.optimizer)
        return self

    def weights(self):
        return self.sharded.full_state_dict()


def refusal(function, *args, **kwargs):
    """The text of the `RunError` that the call must raise."""
    with pytest.raises(shardfx.RunError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@contextlib.contextmanager
def disk_full_after(size_bytes):
    """The kernel fails this process's writes beyond that size of a file."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
