"""Ops that need more of a `ShardedTensor` than this rank's shard. Every rank must run them together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import checksum
from shardfx.compiler.ir.operands import map_tensors, tensors_in, written_by
from shardfx.compiler.torch_private import OpOverload, dtensor_become, foreach_norm, local_shard, schema
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.model.reads import TensorRead
from shardfx.runtime.model.sharding import Grid
from shardfx.runtime.model.tensor import (
    ShardedTensor,
    ShardedView,
    base_of,
    has_sharding,
    is_replicated,
    local_tensor,
    replicated,
    sharded,
    wrap,
)
from shardfx.runtime.model.writes import compare_lineages

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]

# For each reduction of all elements: the function for a shard and for the shards' results, and its identity.
REDUCTIONS: dict[OpOverload, tuple[Callable[..., Tensor], float]] = {
    aten.sum.default: (torch.sum, 0),
    aten.mean.default: (torch.sum, 0),
    aten.max.default: (torch.amax, -math.inf),
    aten.min.default: (torch.amin, math.inf),
    aten.any.default: (torch.any, 0),
    aten.all.default: (torch.all, 1),
}


class FullTensors:
    """The full tensors of an op's operands. Views of one tensor are views of one gathered copy."""

    def __init__(
        self, op: OpOverload, read: list[Tensor], written: list[Tensor], draws: bool = False
    ) -> None:
        """A tensor in `written` is not gathered, unless it is in `read` too."""
        self._gathered: dict[int, Tensor] = {}
        targets = [base_of(tensor) for tensor in written if isinstance(tensor, ShardedTensor)]
        sources = [base_of(tensor) for tensor in read if isinstance(tensor, ShardedTensor)]
        # Nothing guarantees that a plain tensor is equal on all ranks, so compare it before it is written.
        plain = [tensor for tensor in read if targets and not isinstance(tensor, DTensor) and tensor.dim()]
        self.grid = (targets + sources)[0].sharding.grid
        self._read = TensorRead(sources)
        if not (draws or plain or self._read.tensors):
            return
        lone_read = None if targets or draws else self._read
        with self.grid.world.consistency_check(_call(op, targets + sources), lone_read) as check:
            divided = {tensor.sharding.name: tensor for tensor in sources if not tensor.sharding.replicated}
            compare_lineages(check, self.grid, divided)
            if plain:
                sharding = targets[0].sharding
                compared = [] if sharding.region is None else plain
                check.require(
                    f"would write different values to {sharding.name}",
                    "A plain tensor counts as replicated, so it must be equal on all ranks. Seed them "
                    "alike, or broadcast it first. To write this rank's shard alone, use to_local().",
                    {f"operand {number}": checksum(tensor) for number, tensor in enumerate(compared, 1)},
                    among=sharding.stage,
                )

    def __call__(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedView):
            return tensor.replay(self(tensor.base))
        if not isinstance(tensor, ShardedTensor):
            return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        shard = local_shard(tensor)
        if tensor.sharding.replicated:
            return shard
        if id(shard) not in self._gathered:
            self._gathered[id(shard)] = self._read.full(tensor)
        return self._gathered[id(shard)]


def on_full_tensors(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run any op on full tensors, and write this rank's part of what it changed back to the shards."""
    args, kwargs = adopt_dtensors(args, kwargs)
    operands, written = tensors_in((args, kwargs)), written_by(op, args, kwargs)
    if any(isinstance(tensor, DTensor) and not isinstance(tensor, ShardedTensor) for tensor in written):
        raise RunError(
            f"{op} writes to a DTensor that is sharded unlike its operands. Pass their full_tensor()."
        )
    targets = [tensor for tensor in written if isinstance(tensor, ShardedTensor)]
    gives_plain = any(map(is_activation, operands))
    # Every rank draws, so that their generators stay in step, but rank 0's values count.
    draws = _is_random(op, args, kwargs) and bool(targets or not gives_plain)
    full_tensors = FullTensors(op, operands, written, draws)
    substitutes = {id(operand): full_tensors(operand) for operand in operands}
    if gpu := next((tensor.device for tensor in written or operands if tensor.is_cuda), None):
        # Eager code computes with an offloaded weight where its other operands are.
        for operand in operands:
            is_offloaded = isinstance(operand, ShardedTensor) and operand.is_cpu and operand.dim()
            if is_offloaded and not any(operand is target for target in written):
                substitutes[id(operand)] = substitutes[id(operand)].to(gpu)
    originals = {id(substitutes[id(tensor)]): tensor for tensor in written}
    new_args, new_kwargs = map_tensors((args, kwargs), lambda tensor: substitutes[id(tensor)])
    results = op(*new_args, **new_kwargs)
    for target in targets:
        _write_back(op, target, substitutes[id(target)], full_tensors, draws)

    def finish(result: Tensor) -> Tensor:
        if id(result) in originals or gives_plain or result.layout != torch.strided:
            return originals.get(id(result), result)
        if draws:
            _from_rank_0(op, full_tensors.grid, result)
            if type(like := args[0]) is ShardedTensor and like.shape == result.shape:
                return sharded(like.sharding, result, result.stride(), result.device)
        return replicated(full_tensors.grid, result)

    return map_tensors(results, finish)


def _is_random(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Attention and recurrent ops are tagged as random, but draw nothing without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    defaults = {formal.name: formal.default_value for formal in schema(op).arguments}
    arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    return all(arguments.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def reduction(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Reduce all elements from each rank's partial result, with no gather."""
    (tensor,), (reduce, neutral) = args, REDUCTIONS[op]
    needs_float = op is aten.mean.default or math.isinf(neutral)
    if not _has_shards(tensor) or kwargs.get("dtype") or (needs_float and not tensor.is_floating_point()):
        return on_full_tensors(op, args, kwargs)
    shard = local_shard(tensor)
    dtype = reduce(shard.new_empty(1)).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    partial = reduce(shard.to(wide)) if tensor.sharding.counted else shard.new_full((), neutral, dtype=wide)
    read = TensorRead([tensor])
    parts = _stack_from_all(op, [tensor], partial, read)
    total = reduce(read.full(tensor).to(wide) if read.is_alone else parts)
    return replicated(
        tensor.sharding.grid, (total / tensor.numel() if op is aten.mean.default else total).to(dtype)
    )


def vector_norm(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensor, order, dims, keepdim = _with_defaults(args, 2, None, False)
    if dims is None and not keepdim and order > 0 and _has_shards(tensor):
        return _norms(op, [tensor], order, kwargs.get("dtype"))[0]
    return on_full_tensors(op, args, kwargs)


def list_of_norms(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Compute the norms of all the gradients that `clip_grad_norm_` passes, with one collective."""
    tensors, order, dtype = _with_defaults(args, 2, kwargs.get("dtype"))
    divided = [tensor for tensor in tensors if _has_shards(tensor) and order > 0]
    norms = dict(zip(map(id, divided), _norms(op, divided, order, dtype) if divided else (), strict=True))
    if full := [tensor for tensor in tensors if is_replicated(tensor)]:
        of_replicated = op([local_shard(tensor) for tensor in full], order, dtype)
        norms |= {
            id(tensor): replicated(tensor.sharding.grid, norm)
            for tensor, norm in zip(full, of_replicated, strict=True)
        }
    return [
        norms[id(tensor)] if id(tensor) in norms else aten.linalg_vector_norm(tensor, order, dtype=dtype)
        for tensor in tensors
    ]


def unscale(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Unscale gradients and share `found_inf`, so that all ranks skip the step if any has an overflow."""
    gradients, found_inf, inverse_scale = args
    if any(isinstance(gradient, ShardedView) for gradient in gradients):
        on_full_tensors(op, args, kwargs)
        return
    await_scaler(gradients[0])
    op(list(map(local_tensor, gradients)), found_inf, inverse_scale)
    sharded_gradients = [gradient for gradient in gradients if isinstance(gradient, ShardedTensor)]
    found_inf.copy_(_stack_from_all(op, sharded_gradients, found_inf, None).max())


MAY_COMMUNICATE = (on_full_tensors, reduction, vector_norm, list_of_norms)


def is_activation(tensor: Tensor) -> bool:
    """Whether `tensor` is plain and no constant scalar. An op with such an operand gives a plain result."""
    return not isinstance(tensor, DTensor) and (tensor.dim() > 0 or tensor.requires_grad)


def adopt_dtensors(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Convert each plain `DTensor` to a `ShardedTensor`, if another argument has the same sharding."""
    shardings = [tensor.sharding for tensor in tensors_in((args, kwargs)) if type(tensor) is ShardedTensor]

    def adopt(tensor: Tensor) -> Tensor:
        for sharding in shardings:
            if type(tensor) is DTensor and has_sharding(tensor, sharding):
                return wrap(sharding, local_shard(tensor), tensor.stride())
        return tensor

    return map_tensors(args, adopt), map_tensors(kwargs, adopt)


def _write_back(
    op: OpOverload, target: ShardedTensor, changed: Tensor, full_tensors: FullTensors, drew: bool
) -> None:
    base = base_of(target)
    full = full_tensors(base)
    if drew:
        _from_rank_0(op, full_tensors.grid, full)
    resized = changed.shape != target.shape
    if resized and (not base.sharding.replicated or isinstance(target, torch.nn.Parameter)):
        raise reshaped_in_place(op, base)
    if resized:
        dtensor_become(target, replicated(full_tensors.grid, changed))
    elif not base.sharding.replicated:
        local_shard(base).copy_(base.sharding.local_view(full))


def reshaped_in_place(op: OpOverload, tensor: ShardedTensor) -> RunError:
    return RunError(
        f"{op} would change the shape or the memory of {tensor.sharding.name}. Do that before "
        "shardfx.compile, or inside `with sharded.unsharded(write_back=True) as model:`."
    )


def _norms(
    op: OpOverload, tensors: list[ShardedTensor], order: float, dtype: torch.dtype | None
) -> list[Tensor]:
    shards = [local_shard(tensor) for tensor in tensors]
    dtypes = [(dtype or shard.dtype).to_real() for shard in shards]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    zero = shards[0].new_zeros(1, dtype=dtypes[0])
    counted = [
        shard if tensor.sharding.counted else zero for tensor, shard in zip(tensors, shards, strict=True)
    ]
    # Clipping takes all norms at once, at every step, so the host must not wait for other hosts there.
    read = None if op is aten._foreach_norm.Scalar else TensorRead(tensors)
    parts = _stack_from_all(op, tensors, shard_norms(counted, order, wide, zero.device), read)
    if read is not None and read.is_alone:
        parts = shard_norms([read.full(tensor) for tensor in tensors], order, wide, zero.device)[None]
    totals = torch.linalg.vector_norm(parts, order, dim=0)
    grid = tensors[0].sharding.grid
    return [
        replicated(grid, total.to(result_dtype)) for total, result_dtype in zip(totals, dtypes, strict=True)
    ]


def shard_norms(shards: Sequence[Tensor], order: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the shards' norms on `device`. Offloaded shards may lie among the others."""
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, shard in enumerate(shards):
        by_device[shard.device][index] = shard.abs() if shard.is_complex() else shard
    norms: dict[int, Tensor] = {}
    for group in by_device.values():
        stacked = torch.stack(foreach_norm(list(group.values()), order, dtype=dtype))
        stacked = stacked.to(device, non_blocking=device.type == "cuda")
        if len(by_device) == 1:
            return stacked
        norms.update(zip(group, stacked, strict=True))
    return torch.stack([norms[index] for index in range(len(shards))])


def await_scaler(tensor: Tensor) -> None:
    """If `tensor` is offloaded, wait for the scale that `GradScaler` copies to the host asynchronously."""
    if (
        isinstance(tensor, ShardedTensor)
        and tensor.is_cpu
        and tensor.sharding.grid.world.device.type == "cuda"
    ):
        torch.cuda.current_stream(tensor.sharding.grid.world.device).synchronize()


def _stack_from_all(
    op: OpOverload, tensors: list[ShardedTensor], local: Tensor, read: TensorRead | None
) -> Tensor:
    """Stack `local` from every rank. Without a `read` all ranks must call, and the hosts need not wait."""
    grid = tensors[0].sharding.grid

    def compare(check: ConsistencyCheck) -> None:
        if read is not None:
            compare_lineages(check, grid, {tensor.sharding.name: tensor for tensor in tensors})

    return grid.stack_from_all(_call(op, tensors), local, compare, read)


def _from_rank_0(op: OpOverload, grid: Grid, drawn: Tensor) -> None:
    with grid.world.abort_on_error(str(op)):
        grid.broadcast(grid.mesh.axes, f"the broadcast of rank 0's {op}", drawn)


def _call(op: OpOverload, tensors: list[ShardedTensor]) -> str:
    names = list(dict.fromkeys(tensor.sharding.name for tensor in tensors))
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return f"{op.overloadpacket.__name__} on the sharded tensor {names[0]}{more}"


def _with_defaults(args: Args, *defaults: Any) -> Args:
    """Fill in omitted arguments. `defaults` begins with that of the second argument."""
    return (*args, *defaults[len(args) - 1 :])


def _has_shards(tensor: Tensor) -> bool:
    return type(tensor) is ShardedTensor and not tensor.sharding.replicated and tensor.numel() > 0
