"""Trace the model's own `torch.distributed` calls and `SyncBatchNorm`, as collectives between data shards.

Every collective is written as an all-reduce or an all-gather, and a slice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import argument_names
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ops.collectives import ALL_GATHER, ALL_REDUCE
from shardfx.compiler.torch_private import (
    OpOverload,
    finished_work,
    group_members,
    plain_batch_norm,
    reduce_op_name,
    schema,
)

_GLOBAL_VIEW = (
    "this communicates between ranks itself. Pass per_rank=True to shardfx.compile if the model is written "
    "for one rank's batch. Otherwise remove the call: the model sees the global batch."
)


class Collectives:
    """The collectives of one trace. `data_axes` is None in the global view, which refuses them."""

    def __init__(self, mesh: Mesh, data_axes: Axes | None) -> None:
        self._mesh, self._data_axes = mesh, data_axes
        self.results: list[Tensor] = []

    def trace(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a c10d op on fake tensors, and return what it would."""
        if self._data_axes is None:
            raise CompileError(_GLOBAL_VIEW)
        name = op.__name__.partition(".")[0]
        given = dict(zip(argument_names(op), args, strict=False)) | kwargs
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if name not in _C10D and name not in _FUNCTIONAL:
            raise CompileError(
                f"torch.distributed's {name.strip('_')} cannot be traced. Use all_reduce, all_gather, "
                "reduce_scatter, all_to_all or broadcast, or move the call out of the model."
            )
        group = self.group(given.get("process_group", given.get("group_name")))
        if name in _FUNCTIONAL:
            return _FUNCTIONAL[name](group, *args)
        _C10D[name](group, given)
        return (args[0], finished_work()) if len(schema(op).returns) == 2 else finished_work()

    def group(self, process_group: Any) -> _Group:
        assert self._data_axes is not None
        ranks, member = group_members(process_group)
        mesh, data_axes = self._mesh, self._mesh.ordered(self._data_axes)
        for count in range(len(data_axes) + 1):
            for axes in itertools.combinations(data_axes, count):
                if mesh.group(axes, ranks[0]) == ranks:
                    return _Group(axes, len(ranks), member, self.results)
        raise CompileError(
            f"this communicates among {len(ranks)} ranks, but mesh {mesh} has {mesh.size(*data_axes)} data "
            "shards, so some would count twice or be left out. Pass a group with one rank of each shard, "
            "and take the count from sharded.data_shard and not from get_world_size()."
        )

    def replace_sync_batch_norms(self, model: nn.Module) -> None:
        """Give each `SyncBatchNorm` a forward that can be traced. torch's reads counts on the host."""
        for module in model.modules():
            if type(module).forward is nn.SyncBatchNorm.forward and "forward" not in vars(module):
                vars(module)["forward"] = functools.partial(self._sync_batch_norm, module)

    def _sync_batch_norm(self, module: Any, x: Tensor) -> Tensor:
        if self._data_axes is None or not module.training:
            return plain_batch_norm(module, x)
        axes = self._mesh.ordered(self._data_axes)
        shards = _Group(axes, self._mesh.size(*axes), 0, [])
        with _SharedStatistics(shards if module.process_group is None else self.group(module.process_group)):
            return plain_batch_norm(module, x)


class _Group:
    def __init__(self, axes: Axes, size: int, member: int, results: list[Tensor]) -> None:
        self._axes, self.size, self.member, self._results = list(axes), size, member, results

    def reduce(self, x: Tensor, op: Any = "sum") -> Tensor:
        reduction = reduce_op_name(op)
        if reduction == "avg":
            return self.reduce(x) / self.size
        if reduction == "product":
            return self.gather(x).prod(0, dtype=x.dtype)
        if reduction not in ("sum", "max", "min"):
            raise CompileError(f"the reduction {reduction} cannot be traced. Use SUM, AVG, MAX or MIN.")
        if self.size == 1:
            return x.detach().clone()
        return self._keep(ALL_REDUCE(x.detach(), reduction, self._axes))

    def gather(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x.detach()[None]
        return self._keep(ALL_GATHER(x.detach(), self.size, self._axes))

    def own_part(self, x: Tensor) -> Tensor:
        return x.reshape(self.size, -1)[self.member]

    def _keep(self, result: Tensor) -> Tensor:
        self._results.append(result)
        return result


def _write(targets: Sequence[Tensor], values: Any) -> None:
    for target, value in zip(targets, values, strict=True):
        target.detach().copy_(value.reshape(target.shape))


def _all_to_all(group: _Group, given: dict[str, Any]) -> None:
    if len({*given["output_split_sizes"], *given["input_split_sizes"]}) > 1:
        raise CompileError("an all_to_all with unequal splits cannot be traced. Pad the splits to one size.")
    _write([given["output"]], [group.gather(given["input"].reshape(group.size, -1))[:, group.member]])


def _scatter(group: _Group, given: dict[str, Any]) -> None:
    (output,), is_root = given["output_tensors"], group.member == given["root_rank"]
    parts = torch.stack(given["input_tensors"][0]) if is_root else output.new_zeros(group.size, *output.shape)
    _write([output], [group.reduce(parts)[group.member]])


def _gather(group: _Group, given: dict[str, Any]) -> None:
    parts = group.gather(given["input_tensors"][0]).unbind()
    for outputs in given["output_tensors"]:  # which only the root of a `gather` has
        _write(outputs, parts)


def _all_reduce(group: _Group, given: dict[str, Any]) -> None:
    _write(given["tensors"], [group.reduce(x, given["reduce_op"]) for x in given["tensors"]])


_C10D: dict[str, Callable[[_Group, dict[str, Any]], None]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _all_reduce,
    "broadcast_": lambda group, given: _write(
        given["tensors"], [group.gather(x)[given["root_rank"]] for x in given["tensors"]]
    ),
    "allgather_": _gather,
    "gather_": _gather,
    "scatter_": _scatter,
    "_allgather_base_": lambda group, given: _write(
        [given["output_tensor"]], [group.gather(given["input_tensor"])]
    ),
    "_reduce_scatter_base_": lambda group, given: _write(
        [given["output_tensor"]], [group.own_part(group.reduce(given["input_tensor"], given["reduce_op"]))]
    ),
    "reduce_scatter_": lambda group, given: _write(
        given["output_tensors"],
        [group.reduce(torch.stack(given["input_tensors"][0]), given["reduce_op"])[group.member]],
    ),
    "alltoall_": lambda group, given: _write(
        given["output_tensors"], group.gather(torch.stack(given["input_tensors"]))[:, group.member].unbind()
    ),
    "alltoall_base_": _all_to_all,
    "barrier": lambda group, given: None,  # the ranks met at the start of the call
}
_FUNCTIONAL: dict[str, Callable[..., Tensor]] = {
    "all_reduce": lambda group, x, op, name: group.reduce(x, op),
    "all_gather_into_tensor": lambda group, x, size, name: group.gather(x).reshape(-1, *x.shape[1:]),
    "reduce_scatter_tensor": lambda group, x, op, size, name: group.reduce(x, op).chunk(size)[group.member],
}


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: _Group) -> Tensor:
        ctx.group = group
        return group.reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.reduce(grad), None


class _SharedStatistics(TorchFunctionMode):
    """Makes `batch_norm` take its statistics over the samples of a whole group."""

    def __init__(self, group: _Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is nn.functional.batch_norm else func)(*args, **kwargs or {})

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        def total(value: Tensor) -> Tensor:
            return _Sum.apply(value, self._group)  # type: ignore[no-any-return, no-untyped-call]

        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        dims, by_channel = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
        count = total(wide.new_full((), x.numel() // x.shape[1]))
        mean = total(wide.sum(dims)) / count
        centered = wide - mean.view(by_channel)
        squares = total(centered.square().sum(dims))
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((squares / (count - 1)).detach().to(running_var.dtype), momentum)
        scale = (squares / count + eps).rsqrt()
        result = centered * (scale if weight is None else scale * weight).view(by_channel)
        return (result if bias is None else result + bias.view(by_channel)).to(x.dtype)
