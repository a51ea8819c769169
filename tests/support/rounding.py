"""Makes one rank round differently from the others, as another GPU kernel would."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardfx.passes.request import CompileRequest

aten = torch.ops.aten
_SUMS = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.sum, aten.mean, aten.embedding_dense_backward)


class Perturbed(TorchDispatchMode):
    """On the last rank, passes the results of some ops through `change`, which writes in place."""

    def __init__(self, ops, change):
        super().__init__()
        self.ops = ops if dist.get_rank() == dist.get_world_size() - 1 else ()
        self.change = change

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in self.ops:
            self.change(result, *args)
        return result


def _last_bit(result, *operands):
    if result.is_floating_point():
        result.copy_(result.nextafter(result * 2))


@contextlib.contextmanager
def rounding_like_gpus():
    """Compile as for devices that round differently, and move the last rank's sums by one bit."""
    with mock.patch.object(CompileRequest, "rounds_alike", False), Perturbed(_SUMS, _last_bit):
        yield
