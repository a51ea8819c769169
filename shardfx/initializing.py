"""`init_weights(sharded=True)`: the user's function runs on the sharded tensors themselves.

Those already act as full tensors, and run elementwise ops on the shards. Two kinds of op would still gather,
so they get rules here: random fills, which hash each element's coordinates, and writes to a slice.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardfx.compiler.capture.random_ops import DISTRIBUTIONS, Sampler, named_arguments
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.operands import tensors_in, written_by
from shardfx.compiler.ops.random import RANDOM_BITS, call_key
from shardfx.compiler.torch_private import OpOverload, TorchDispatchMode, local_shard
from shardfx.runtime.model import lineage
from shardfx.runtime.model.init_weights import check_arguments, has_nan, undo_assignments
from shardfx.runtime.model.members import buffers_of
from shardfx.runtime.model.shards import Shards, write_buffer
from shardfx.runtime.model.tensor import (
    ShardedTensor,
    ShardedView,
    base_of,
    local_tensor,
    meta_of,
    replicated,
)

aten = torch.ops.aten
# The elements that are drawn at once, by device. A draw needs several temporaries of that size.
_TILE = {"cpu": 2**16, "cuda": 2**22}
_FILLS = (aten.fill_, aten.zero_, aten.copy_)
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")


def init_shards(shards: Shards, function: Callable[[nn.Module], object], seed: int) -> None:
    world, device = shards.world, shards.world.device
    with world.consistency_check(f"init_weights(seed={seed}, sharded=True)"):
        check_arguments(shards, function, seed)
    members, blank = {**shards.members, **buffers_of(shards.model)}, shards.unfilled()
    tensors = {name: member.get() for name, member in members.items()}

    def initialize(module: nn.Module) -> None:
        with _OnShards(device):
            function(module)
        for name, assigned in undo_assignments(members, tensors):
            if isinstance(tensors[name], ShardedTensor):
                tensors[name].copy_(assigned)
            else:
                write_buffer(tensors[name], assigned)

    try:
        with torch.no_grad(), device, torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            nn.Module.apply(shards.model, initialize)
    except Exception as error:
        shards.mark_unfilled({name: tensors[name] for name in blank})
        if isinstance(error, RunError):  # which all ranks have raised
            raise
        # This reports the error in whichever consistency check the other ranks reach next.
        with world.consistency_check("init_weights"):
            raise
    finally:
        for name, member in members.items():
            member.set(tensors[name])
    with world.consistency_check("the end of init_weights") as check:
        check.payload = [name for name in blank if has_nan(local_tensor(tensors[name]))]
    unfilled = set().union(*check.payloads)
    shards.mark_unfilled({name: tensors[name] for name in blank if name in unfilled})


class _Part(NamedTuple):
    """This rank's elements of a tensor, which form a box."""

    values: Tensor
    starts: Sequence[int]


class _OnShards(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], Tensor) else None
        others = tensors_in((args[first is not None :], kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags and not others:
            return self._random(op, args, kwargs)
        takes_scalars = all(type(other) is Tensor and not other.dim() for other in others)
        is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _FILLS
        edits_view = isinstance(first, ShardedView) and takes_scalars and written_by(op, args, kwargs)
        if is_elementwise and edits_view and (part := _local_part(args[0])) is not None:
            op(part.values, *args[1:], **kwargs)
            lineage.record(op, args, kwargs, first)
            return first
        return op(*args, **kwargs)

    def _random(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Fill by hashing coordinates. Plain tensors do so too, since another spec may shard them."""
        name, arguments = op.overloadpacket.__name__, named_arguments(op, args, kwargs)
        options = {key: value for key, value in kwargs.items() if key in _FACTORY_OPTIONS}
        family = name.removesuffix("_").removesuffix("_like")
        if family not in DISTRIBUTIONS or family == "random":
            return op(*args, **kwargs)
        if name.endswith("_"):
            target = args[0]
        elif name.endswith("_like"):
            target = torch.empty_like(args[0], **options)
        elif name in ("rand", "randn", "normal") and "size" in arguments:
            target = torch.empty(arguments["size"], **options)
        else:
            return op(*args, **kwargs)
        if target.is_complex() or target.is_meta:
            return op(*args, **kwargs)
        if name.endswith("_"):  # for torch's own errors, such as that of a negative std
            op(torch.empty(0, dtype=target.dtype, device="cpu"), *args[1:])
        generator = arguments.get("generator") or torch.default_generator
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))

        def fill(part: _Part) -> None:
            for tile in _tiles(part, _TILE[self._device.type]):
                sampler = _TileSampler(call_key(seed, 0), target.shape, target.dtype, self._device, tile)
                tile.values.copy_(DISTRIBUTIONS[family](sampler, arguments))

        if (local := _local_part(target)) is None:
            full = torch.empty(target.shape, dtype=target.dtype, device=target.device)
            fill(_Part(full, [0] * full.dim()))
            target.copy_(replicated(target.sharding.grid, full))
        else:
            fill(local)
        if isinstance(target, ShardedTensor):
            lineage.record(op, args, kwargs, target)
            target.lineage.root.mix(seed)
        return target


@dataclass(frozen=True)
class _TileSampler(Sampler):
    """Draws the values of one tile of the tensor."""

    tile: _Part
    draws: Iterator[int] = field(default_factory=itertools.count)

    def bits(self) -> Tensor:
        shape, dims = self.tile.values.shape, range(len(self.shape))
        indices = [
            torch.arange(start, start + size, device=self.device).view(
                [size if other == dim else 1 for other in dims]
            )
            for dim, start, size in zip(dims, self.tile.starts, shape, strict=True)
        ]
        key = torch.full((), int(call_key(int(self.key), next(self.draws))), device=self.device)
        bits: Tensor = RANDOM_BITS(key, indices, list(self.shape))
        return bits


def _tiles(part: _Part, limit: int) -> Iterator[_Part]:
    values, starts = part
    if values.numel() <= limit:
        yield from [part] * bool(values.numel())
        return
    dim = next(dim for dim, size in enumerate(values.shape) if size > 1)
    step = max(1, limit * values.shape[dim] // values.numel())
    for index, piece in enumerate(values.split(step, dim)):
        yield from _tiles(
            _Part(piece, [*starts[:dim], starts[dim] + index * step, *starts[dim + 1 :]]), limit
        )


def _local_part(tensor: Tensor) -> _Part | None:
    """Return this rank's elements, or None for a view that is not made of slices, indices and transposes."""
    if not isinstance(tensor, ShardedTensor):
        return _Part(tensor, [0] * tensor.dim())
    base = base_of(tensor)
    shard, region, view = local_shard(base), base.sharding.region, meta_of(tensor)
    if not tensor.numel():
        return _Part(shard.new_empty(0), ())
    if base is tensor:
        return _Part(shard, [run.start for run in region or ()])
    # Match each dim of the view to a dim of the base, and find the box that the view covers.
    by_stride = {stride: dim for dim, stride in enumerate(base.stride()) if base.shape[dim] > 1}
    dims = [
        by_stride.get(stride, -1) if size > 1 else None
        for size, stride in zip(view.shape, view.stride(), strict=True)
    ]
    firsts, lengths, offset = [0] * base.dim(), [1] * base.dim(), int(view.storage_offset())
    for stride in sorted(by_stride, reverse=True):
        dim = by_stride[stride]
        firsts[dim], offset = divmod(offset, stride)
        lengths[dim] = view.shape[dims.index(dim)] if dim in dims else 1
    is_inside = all(
        first + length <= size for first, length, size in zip(firsts, lengths, base.shape, strict=True)
    )
    if -1 in dims or not is_inside or view.dtype != base.dtype or torch.Size(lengths).numel() != view.numel():
        return None
    if region is None:
        return _Part(shard, ())
    starts = []
    for dim, (run, first, length) in enumerate(zip(region, firsts, lengths, strict=True)):
        start, stop = max(run.start, first), min(run.stop, first + length)
        if start >= stop:
            return _Part(shard.new_empty(0), ())
        shard = shard.narrow(dim, start - run.start, stop - start)
        starts.append(start - first)
    sizes, strides, starts = (
        [default if dim is None else by_dim[dim] for dim in dims]
        for by_dim, default in ((shard.shape, 1), (shard.stride(), 1), (starts, 0))
    )
    return _Part(shard.as_strided(sizes, strides), starts)
