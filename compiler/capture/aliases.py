"""Refuse a kept view of a tensor that changes. A trace holds the two apart, so the view would go stale."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Port, info, placeholders
from shardfx.compiler.ir.trace import Trace


@dataclass(frozen=True)
class ByteRange:
    """The bytes that a tensor spans. It does not keep them alive."""

    storage: weakref.ref[torch.UntypedStorage]
    start: int
    stop: int

    def overlaps(self, other: ByteRange) -> bool:
        storage = self.storage()
        shared = storage is not None and storage is other.storage()
        return shared and self.start < other.stop and other.start < self.stop


def _memories(tensors: Iterable[tuple[Port, Tensor]]) -> dict[Port, ByteRange]:
    spans = {}
    for port, tensor in tensors:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel():
            first, width = int(tensor.storage_offset()), tensor.element_size()
            last = first + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            spans[port] = ByteRange(weakref.ref(tensor.untyped_storage()), first * width, (last + 1) * width)
    return spans


def trainable_memory(model: nn.Module) -> dict[Port, ByteRange]:
    """Return the memory span of each trainable parameter. Call this before shards replace the parameters."""
    return _memories(
        (Port("param", name), param) for name, param in model.named_parameters() if param.requires_grad
    )


def check_aliases(model: nn.Module, trace: Trace, trainable: dict[Port, ByteRange]) -> None:
    tensors = {Port("buffer", name): tensor for name, tensor in model.named_buffers()}
    tensors |= {Port("constant", name): tensor for name, tensor in trace.constants.items()}
    memories = _memories(tensors.items())
    changing = trainable | {port: memories[port] for port in trace.outputs if port in memories}
    by_storage: dict[int, list[Port]] = {}
    for port, memory in changing.items():
        by_storage.setdefault(id(memory.storage()), []).append(port)
    for node in placeholders(trace.graph):
        view = info(node).port
        if view is None or view not in memories or not node.users:
            continue
        for base in by_storage.get(id(memories[view].storage()), ()):
            if base != view and changing[base].overlaps(memories[view]):
                what = f"the buffer {view.name}" if view.kind == "buffer" else "a tensor"
                raise CompileError(
                    f"{info(next(iter(node.users))).origin} reads {what} that shares memory with "
                    f"{base.name}, and would not see it change.\nTake the view from {base.name} inside "
                    "forward, or clone() it to keep its present values."
                )
