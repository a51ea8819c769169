"""What each op does on a `ShardedTensor`.

| Op                                                | Runs                                            |
|---------------------------------------------------|-------------------------------------------------|
| Elementwise, `foreach` or fused, sharded alike    | On the shards, with no communication            |
| A view                                            | On the full tensor, once the view is used       |
| A reduction of all elements                       | On the shards, and then on their results        |
| Any other                                         | On full tensors; writes go back to the shards   |
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.operands import map_tensors, tensors_in, written_by
from shardfx.compiler.torch_private import (
    OpOverload,
    composite_kernel,
    dtensor_become,
    local_shard,
    overloads_of,
    schema,
)
from shardfx.runtime.model import full_tensor_ops, lineage, versions
from shardfx.runtime.model.full_tensor_ops import (
    Args,
    FullTensors,
    Kwargs,
    adopt_dtensors,
    is_activation,
    on_full_tensors,
)
from shardfx.runtime.model.sharding import Sharding
from shardfx.runtime.model.tensor import (
    ShardedTensor,
    ShardedView,
    base_of,
    has_sharding,
    local_tensor,
    meta_of,
    replicated,
    view_of,
    wrap,
)

aten = torch.ops.aten
Rule = Callable[[OpOverload, Args, Kwargs], Any]

# Elementwise, though torch does not tag them so.
_UNTAGGED = {"_to_copy", "_pin_memory", "copy", "fill", "zero", "floor_divide", "masked_fill"}
_UNTAGGED |= {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
_UNTAGGED |= {"fma"}  # which torch.compile makes of an optimizer's addcmul_
_SHARDING = operator.attrgetter("sharding")
_FUSED = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}


@functools.cache
def rule_for(op: OpOverload) -> Rule:
    if "c10d" in op.namespace:
        return _communication
    # Autograd has taken these apart already, except in inference mode.
    if op not in _RULES and (parts := composite_kernel(op, "cpu")):
        return lambda _, args, kwargs: parts(*args, **kwargs)
    compute = _computation_for(op)
    writes = schema(op).is_mutable
    may_be_replayed = compute is _elementwise and not writes

    def rule(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if writes:
            _before_write(args[0][0] if type(args[0]) is list and args[0] else args[0])
            for target in tensors_in((args[0], kwargs)):
                if isinstance(target, ShardedTensor):
                    target.await_uploads()
        result = compute(op, args, kwargs)
        lineage.record(op, args, kwargs, result)
        if compute in full_tensor_ops.MAY_COMMUNICATE:
            _mark_reduced(args, result)
        elif may_be_replayed and type(result) is type(args[0]) is ShardedTensor and result.sharding.versions:
            versions.record_recipe(op, args, kwargs, result)
        return result

    return rule


ShardedTensor.rule_for = staticmethod(rule_for)


def _before_write(target: Any) -> None:
    """Serve ranks that still read a parameter before a manual update. Optimizers do this in a hook."""
    if isinstance(target, ShardedTensor) and target.lineage.root.of_parameter:
        target.sharding.grid.world.reads.before_update()


def _mark_reduced(args: Args, result: Any) -> None:
    if any(map(_is_sharded, tensors_in(args))):
        for total in tensors_in(result):
            if type(total) is ShardedTensor and total.sharding.replicated:
                total.lineage.root.from_all_ranks = True


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedView) or (
        isinstance(tensor, ShardedTensor) and not tensor.sharding.replicated
    )


def _computation_for(op: OpOverload) -> Rule:
    name = op.overloadpacket.__name__
    if op in _RULES:
        return _RULES[op]
    if torch.Tag.nondeterministic_seeded in op.tags:
        return on_full_tensors
    if torch.Tag.inplace_view in op.tags:
        return _view_in_place
    if op.is_view:
        return _view
    if name in _FUSED or (name.startswith("_foreach_") and _is_elementwise(name.removeprefix("_foreach_"))):
        return _foreach
    gives_one_tensor = [str(formal.type) for formal in schema(op).returns] == ["Tensor"]
    return _elementwise if gives_one_tensor and _is_elementwise(name) else on_full_tensors


def _is_elementwise(name: str) -> bool:
    name = name.removesuffix("_")
    # `max` is elementwise for two tensors, and a reduction for one.
    overloads = overloads_of(getattr(aten, name, None)) if name not in ("max", "min") else []
    return name in _UNTAGGED or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _elementwise(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    template = args[0]
    if type(template) is not ShardedTensor or (kwargs and tensors_in(kwargs)):
        return _mixed_elementwise(op, args, kwargs)
    sharding, shards = template.sharding, []
    for value in args:
        if type(value) is ShardedTensor and (
            value.sharding is sharding or value.sharding.key == sharding.key
        ):
            value = local_shard(value)
        elif isinstance(value, Tensor):
            if not _is_scalar(value):
                return _mixed_elementwise(op, args, kwargs)
            value = local_tensor(value)
        shards.append(value)
    result = op(*shards, **kwargs)
    return template if result is shards[0] else _like(template, result, kwargs)


def _mixed_elementwise(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run an elementwise op whose operands are sharded differently. Each rank computes only its shard."""
    original_targets = written_by(op, args, kwargs)
    args, kwargs = adopt_dtensors(args, kwargs)
    operands, written = tensors_in((args, kwargs)), written_by(op, args, kwargs)
    shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
    gives_plain = any(map(is_activation, operands))
    templates = [
        operand
        for operand in written or ([] if gives_plain else operands)
        if type(operand) is ShardedTensor and operand.shape == shape and not operand.sharding.replicated
    ]
    if not templates:
        result = on_full_tensors(op, args, kwargs)
        return original_targets[0] if original_targets else result
    template = templates[0]
    others = {id(operand): operand for operand in operands if not has_sharding(operand, template.sharding)}
    full_tensors = FullTensors(op, list(others.values()), [template])

    def part(tensor: Tensor) -> Tensor:
        if id(tensor) not in others:
            return local_shard(tensor)
        full = full_tensors(tensor)
        return template.sharding.local_view(full) if full.dim() else full

    result = op(*map_tensors(args, part), **map_tensors(kwargs, part))
    return original_targets[0] if original_targets else _like(template, result, kwargs)


def _foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run a foreach op in one call if the lists are sharded alike, and otherwise once for each index."""
    templates = next(arg for arg in args if isinstance(arg, list))
    if kwargs.get("found_inf") is not None:
        full_tensor_ops.await_scaler(templates[0])
    shardings = [tensor.sharding if type(tensor) is ShardedTensor else None for tensor in templates]
    local = [_shards(arg, shardings) if isinstance(arg, list) else _shared_argument(arg) for arg in args]
    settings = {key: _shared_argument(value) for key, value in kwargs.items()}
    if not any(arg is NotImplemented for arg in (*local, *settings.values())):
        results = op(*local, **settings)
        return results and [
            result if sharding is None else _like(template, result, kwargs)
            for template, sharding, result in zip(templates, shardings, results, strict=True)
        ]
    if len(templates) == 1 or any(isinstance(arg, Tensor) and arg.dim() for arg in args):
        return on_full_tensors(op, args, kwargs)
    by_index = [
        op(*(arg[index : index + 1] if isinstance(arg, list) else arg for arg in args), **kwargs)
        for index in range(len(templates))
    ]
    return None if by_index[0] is None else [result for (result,) in by_index]


def _shards(values: list[Any], shardings: list[Sharding | None]) -> Any:
    if not values or not isinstance(values[0], Tensor):
        return values
    # Fast paths for an optimizer's lists: tensors that are sharded like the parameters, and step counts.
    kinds = set(map(type, values))
    if kinds == {ShardedTensor} and list(map(_SHARDING, values)) == shardings:
        return list(map(local_shard, values))
    if kinds == {Tensor} and not any(map(Tensor.dim, values)):
        return values
    shards = []
    for value, sharding in zip(values, shardings, strict=True):
        if type(value) is ShardedTensor:
            if value.sharding is not sharding and (sharding is None or value.sharding.key != sharding.key):
                return NotImplemented
            value = local_shard(value)
        elif isinstance(value, DTensor) or (sharding is not None and value.dim()):
            return NotImplemented
        shards.append(value)
    return shards


def _shared_argument(value: Any) -> Any:
    """Unwrap an argument of a foreach op that applies to every index, such as a learning rate."""
    if isinstance(value, DTensor):
        return local_shard(value) if _is_scalar(value) else NotImplemented
    return NotImplemented if isinstance(value, list) else value


def _is_scalar(tensor: Tensor) -> bool:
    if type(tensor) is ShardedTensor:
        return not tensor.dim() and tensor.sharding.replicated
    return not (tensor.dim() or isinstance(tensor, DTensor) or tensor.requires_grad)


def _like(template: ShardedTensor, shard: Tensor, kwargs: Kwargs) -> ShardedTensor:
    stride = shard.stride() if template.sharding.replicated else template.stride()
    if kwargs and (order := kwargs.get("memory_format")) not in (None, torch.preserve_format):
        stride = torch.empty_like(meta_of(template), memory_format=order).stride()
    return wrap(template.sharding, shard, stride)


def _view(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    source, *rest = args
    if not isinstance(source, ShardedTensor):
        return on_full_tensors(op, args, kwargs)
    # Autograd gives a view its base's version counter, which a tensor made in inference mode cannot take.
    with torch.inference_mode(source.is_inference()):
        if op is aten.detach.default and type(source) is ShardedTensor:
            return wrap(source.sharding, local_shard(source), source.stride())
        # Through an alias, because the op may be one that changes its operand's shape.
        return _views(source, lambda full: op(aten.alias.default(full), *rest, **kwargs))


def _views(source: ShardedTensor, take: Callable[[Tensor], Any]) -> Any:
    sharding = source.sharding
    if isinstance(source, ShardedView):
        base, source_view = source.base, source.replay
    else:
        base, source_view = wrap(sharding, local_shard(source), source.stride()), aten.alias.default
        base.lineage = source.lineage
    base_values = local_shard(base) if base.sharding.replicated else meta_of(base)
    taken = take(source_view(base_values))

    def wrap_view(view: Tensor, replay: Callable[[Tensor], Tensor]) -> Tensor:
        if _geometry(view) == _geometry(base_values):
            return wrap(base.sharding, local_shard(base), base.stride())
        return replicated(sharding.grid, view) if base.sharding.replicated else view_of(base, replay, view)

    def replay_of(index: int) -> Callable[[Tensor], Tensor]:
        return lambda full: take(source_view(full))[index]

    if isinstance(taken, Tensor):
        return wrap_view(taken, lambda full: take(source_view(full)))
    return [wrap_view(view, replay_of(index)) for index, view in enumerate(taken)]


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _view_in_place(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    if op.overloadpacket in (aten.resize_, aten.resize_as_) or not isinstance(source, ShardedTensor):
        return on_full_tensors(op, args, kwargs)
    if isinstance(source, nn.Parameter) or (op.overloadpacket is aten.set_ and source.dim()):
        raise full_tensor_ops.reshaped_in_place(op, source)
    history = source.lineage
    dtensor_become(source, _view(op, args, kwargs))
    source.lineage = history
    return source


def _new(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run a `new_*` op. A result of the source's shape is sharded like it, and any other is plain."""
    source, shape, *rest = args
    if type(source) is not ShardedTensor or tuple(shape) != source.shape or not shape:
        return op(torch.empty(0, dtype=source.dtype, device=source.device), shape, *rest, **kwargs)
    meta = op(meta_of(source), shape, *rest, **{**kwargs, "device": "meta", "pin_memory": None})
    shard = source.sharding.empty(meta.stride(), meta.dtype, kwargs.get("device") or source.device)
    if op is not aten.new_empty.default and op is not aten.new_empty_strided.default:
        shard.fill_(rest[0] if rest else int(op is aten.new_ones.default))
    return wrap(source.sharding, shard, meta.stride())


def _on_local_shard(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    return op(local_shard(base_of(tensor)), *rest, **kwargs)


def _communication(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    arguments = dict(zip((formal.name for formal in schema(op).arguments), args, strict=False)) | kwargs
    tensors = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, ShardedTensor)]
    for tensor in tensors:
        if tensor.lineage.from_all_ranks and _is_sum(arguments.get("reduce_op")) and not _is_sharded(tensor):
            raise RunError(
                f"{op} would add up a value that was computed from full sharded tensors, such as a gradient "
                "norm. It covers all ranks already and is equal on them, so remove the call, and any "
                "division by the number of ranks."
            )
        if _is_sharded(tensor):
            raise RunError(
                f"{op} was given {tensor.sharding.name}, which is sharded. Parameters and gradients agree "
                "between the ranks already, so remove the call. To send this rank's shard, pass to_local()."
            )
    local_args, local_kwargs = map_tensors(
        (args, kwargs),
        lambda operand: local_shard(operand) if isinstance(operand, ShardedTensor) else operand,
    )
    group: Any = arguments.get("process_group")
    for tensor in tensors:
        tensor.await_uploads()
        # So that the next call compares its replicas by value.
        torch.autograd.graph.increment_version(local_shard(tensor))
        makes_equal = op.overloadpacket.__name__ in ("allreduce_", "allreduce_coalesced_", "broadcast_")
        if makes_equal and dist.ProcessGroup.unbox(group).size() == tensor.sharding.grid.world.size:
            tensor.lineage.root.restart(tensor.sharding.new_lineage())
    return op(*local_args, **local_kwargs)


def _is_sum(reduce_op: Any) -> bool:
    """Functional collectives name their reduction, and the others pass an object."""
    if reduce_op is None or isinstance(reduce_op, str):
        return reduce_op == "sum"
    return bool(reduce_op.op() == dist.ReduceOp.SUM.value)


_RULES: dict[OpOverload, Rule] = {
    **dict.fromkeys(full_tensor_ops.REDUCTIONS, full_tensor_ops.reduction),
    aten.linalg_vector_norm.default: full_tensor_ops.vector_norm,
    aten._foreach_norm.Scalar: full_tensor_ops.list_of_norms,
    aten._amp_foreach_non_finite_check_and_unscale_.default: full_tensor_ops.unscale,
    **{
        getattr(aten, f"new_{kind}").default: _new
        for kind in ("empty", "empty_strided", "zeros", "ones", "full")
    },
    aten.is_pinned.default: _on_local_shard,
    aten.record_stream.default: _on_local_shard,
    aten.is_same_size.default: lambda _, args, kwargs: args[0].shape == args[1].shape,
}
