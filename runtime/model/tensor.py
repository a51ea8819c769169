"""Parameters, gradients and what is computed from them: a shard that acts as the full tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import Fingerprint
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ir.tensor_classes import marks_of
from shardfx.compiler.torch_private import (
    OpOverload,
    adopt_dtensor_subclass,
    compute_local_shard,
    dtensor_become,
    dtensor_of,
    local_shard,
    set_own_hook,
)
from shardfx.runtime.model.lineage import HasLineage, inherit
from shardfx.runtime.model.sharding import Grid, Sharding

SAVE_ADVICE = (
    "To write the full model, call shardfx.save_safetensors(path, sharded) on every rank. Or enter "
    "`with sharded.unsharded(rank=0) as model:` on every rank, and save `model` where it is not None."
)
_NOT_AVERAGED = "_shardfx_not_averaged"
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


class _Placements(tuple[Any, ...]):
    """Carries a sharding through `torch.compile`, which lets a DTensor flatten to nothing but its spec."""

    sharding: Sharding


class ShardedTensor(DTensor, HasLineage):
    """A DTensor on which every op gives what it would on the full tensor. `dispatch.py` has the rules.

    The methods here are those that never reach torch's dispatcher. `copying.py` adds deepcopy and pickle.
    """

    # No `__slots__`: torch's asynchronous checkpoints copy only those that the class itself names.
    sharding: Sharding
    rule_for: ClassVar[staticmethod[[OpOverload], Callable[..., Any]]]  # set by `dispatch.py`

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.is_grad_enabled() and op is not torch.ops.aten.detach.default:
            for tensor in tensors_in(args):
                if type(tensor) is ShardedTensor and tensor.requires_grad and tensor.is_leaf:
                    set_own_hook(
                        tensor, functools.partial(averaged_gradient, tensor.sharding, tensor.stride())
                    )
        return cls.rule_for(op)(op, args, kwargs or {})

    def __tensor_flatten__(self) -> Any:
        """For `torch.compile(optimizer.step)`."""
        names, (placements, *rest) = super().__tensor_flatten__()  # type: ignore[no-untyped-call]
        placements = _Placements(placements)
        placements.sharding = self.sharding
        return names, (placements, *rest)

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: Any, flatten_spec: Any, outer_size: Any, outer_stride: Any
    ) -> Any:
        dtensor = DTensor.__tensor_unflatten__(inner_tensors, flatten_spec, outer_size, outer_stride)
        return wrap(flatten_spec[0].sharding, local_shard(dtensor), dtensor.stride())

    def await_uploads(self) -> None:
        """Call before writing to the shard. A forward call may still be reading it from host memory."""
        if self.is_cpu:  # a view of an offloaded parameter has another sharding, which is not `offloaded`
            self.sharding.grid.world.host_link.synchronize()

    def to_local(self, *, grad_placements: Any = None) -> torch.Tensor:
        self.await_uploads()
        return super().to_local(grad_placements=grad_placements)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """Return the full value as a plain tensor. Unless it is replicated, every rank must call this."""
        full: torch.Tensor = torch.empty_strided(
            self.shape, torch.empty_like(meta_of(self)).stride(), dtype=self.dtype, device=self.device
        )
        return full.copy_(self)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        """Replicate across all pipeline stages too, since torch's own tools gather a tensor this way."""
        staged = self.device_mesh.size() < self.sharding.grid.world.size
        replicates = placements and all(placement.is_replicate() for placement in placements)
        if staged and replicates and device_mesh in (None, self.device_mesh):
            return replicated(self.sharding.grid, self._values())
        return super().redistribute(device_mesh, placements, **options)

    @property
    def data(self) -> torch.Tensor:
        # Unlike torch's, it shares the version counter, by which a model built on meta is seen to be filled.
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        converted = value.dtype != self.dtype or value.device != self.device
        if value.shape != self.shape or (converted and isinstance(self, nn.Parameter)):
            raise RunError(
                f"{self.sharding.name} is {_described(self)}, so its .data cannot become "
                f"{_described(value)}. Convert the model before shardfx.compile, or change it inside "
                "`with sharded.unsharded(write_back=True) as model:`."
            )
        if of_parameter := self.lineage.root.of_parameter:
            self.sharding.grid.world.reads.before_update()
        # Other tensors keep the old values, as a backup made by `old = p.data` must.
        dtensor_become(self, laid_out_like(self, value))
        self.lineage.root.of_parameter |= of_parameter
        torch.autograd.graph.increment_version(self)
        source = local_tensor(base_of(value)).detach()
        if (
            isinstance(self, nn.Parameter)
            and source.untyped_storage() is not local_shard(self).untyped_storage()
        ):
            self.lineage.root.assigned = source, Fingerprint(source)

    @torch.no_grad()
    def _values(self) -> torch.Tensor:
        return self.full_tensor()

    def tolist(self) -> Any:
        return self._values().tolist()

    def __float__(self) -> float:
        return float(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())

    def _number(self) -> Any:
        """Return `item()` without the dispatcher, which hides subclasses inside `torch.tensor([...])`."""
        if self.numel() != 1:
            return self.item()  # which raises
        op = torch.ops.aten._local_scalar_dense.default
        return self.rule_for(op)(op, (self,), {})

    def numpy(self, *, force: bool = False) -> Any:
        if is_replicated(self):
            self.await_uploads()
            return local_shard(self).numpy(force=force)
        array = self._values().numpy(force=force)
        array.flags.writeable = False  # since a write would not reach the shards
        return array

    def data_ptr(self) -> int:
        return local_shard(self).data_ptr() if is_replicated(self) else super().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return local_shard(self).untyped_storage() if is_replicated(self) else super().untyped_storage()

    def storage(self) -> Any:
        if not is_replicated(self):
            raise RunError(
                f"{self.sharding.name} is sharded, so no rank holds all of its data. {SAVE_ADVICE}"
            )
        return local_shard(self).storage()

    def __format__(self, format_spec: str) -> str:
        if self.dim() == 0 and (format_spec or is_replicated(self)):
            return format(self.item(), format_spec)
        return object.__format__(self, format_spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(local_shard(self)) if is_replicated(self) else super().__repr__()  # type: ignore[no-untyped-call]


class ShardedView(ShardedTensor):
    """A view of a sharded tensor. It holds no values: each use takes the same view of the gathered `base`."""

    base: ShardedTensor
    replay: Callable[[torch.Tensor], torch.Tensor]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedView({_described(self)} of {self.base.sharding.name})"


compute_local_shard(ShardedView, lambda view: view.replay(view.base.full_tensor()))
adopt_dtensor_subclass(ShardedTensor)
adopt_dtensor_subclass(ShardedView)


def wrap(sharding: Sharding, shard: torch.Tensor, stride: tuple[int, ...]) -> ShardedTensor:
    """Return a `ShardedTensor` for this rank's `shard`. `stride` is that of the full tensor."""
    tensor: ShardedTensor = dtensor_of(ShardedTensor, shard, sharding.spec(stride, shard.dtype))
    tensor.sharding, tensor.lineage = sharding, sharding.new_lineage()
    if sharding.versions is not None:
        sharding.versions.add(tensor.lineage, shard)
    return tensor


def replicated(grid: Grid, full: torch.Tensor) -> ShardedTensor:
    return wrap(grid.replicated(full.shape), full, full.stride())


def view_of(base: ShardedTensor, replay: Callable[[torch.Tensor], torch.Tensor], meta: torch.Tensor) -> Any:
    sharding = base.sharding.grid.replicated(meta.shape)
    empty = local_shard(base).new_empty(0, dtype=meta.dtype)
    view = dtensor_of(ShardedView, empty, sharding.spec(meta.stride(), meta.dtype))
    view.sharding, view.base, view.replay, view.lineage = sharding, base, replay, base.lineage
    return view


def as_dtensor(tensor: ShardedTensor) -> torch.Tensor:
    """Return the same shard as a plain `DTensor`, whose ops involve only the ranks of its stage."""
    spec = tensor.sharding.spec(tensor.stride(), tensor.dtype)
    dtensor: torch.Tensor = dtensor_of(DTensor, local_shard(tensor).detach(), spec)
    return dtensor


def laid_out_like(template: ShardedTensor, value: torch.Tensor, checked: bool = True) -> ShardedTensor:
    """Return `value` with the sharding and strides of `template`. It is copied only if those differ.

    All ranks must call this if it copies. The exception is a full `value` with `checked=False`, which is not
    compared between the ranks.
    """
    sharding, stride = template.sharding, template.stride()
    if has_sharding(value, sharding):
        # torch's own ops leave an empty tensor on the CPU outside a DTensor's mesh.
        shard = local_shard(value) if isinstance(value, ShardedTensor) else local_shard(value).detach()
        shard = shard.to(template.device)
        if value.stride() == stride:
            alias = wrap(sharding, shard, stride)
            if isinstance(value, ShardedTensor) and shard is local_shard(value):
                alias.lineage = value.lineage
            elif isinstance(value, ShardedTensor):
                inherit(alias, value)
            return alias
    elif not checked and (not isinstance(value, DTensor) or is_replicated(value)):
        result = sharded(sharding, local_tensor(value).detach(), stride, template.device)
        inherit(result, value)
        return result
    result = wrap(sharding, sharding.empty(stride, value.dtype, template.device), stride)
    result.copy_(value.detach())
    return result


def sharded(
    sharding: Sharding, full: torch.Tensor, stride: tuple[int, ...], device: torch.device
) -> ShardedTensor:
    """Return a `ShardedTensor` that holds a copy of this rank's part of the plain tensor `full`."""
    return wrap(sharding, sharding.empty(stride, full.dtype, device).copy_(sharding.local_view(full)), stride)


def has_sharding(value: torch.Tensor, sharding: Sharding) -> bool:
    """Whether `value` is a DTensor, of any class, that is divided as `sharding` describes."""
    if isinstance(value, ShardedTensor):
        return type(value) is ShardedTensor and value.sharding.key == sharding.key
    layout = (sharding.shape, sharding.device_mesh, sharding.placements)
    if not isinstance(value, DTensor) or (value.shape, value.device_mesh, value.placements) != layout:
        return False
    # A mesh that was loaded from a file still has the coordinates of the rank that saved it.
    if value.device_mesh.get_coordinate() != sharding.device_mesh.get_coordinate():
        raise RunError(
            f"The value for {sharding.name} is a shard that another rank saved, and lacks the part that rank "
            f"{sharding.grid.world.rank} needs. {SAVE_ADVICE}"
        )
    return True


def as_parameter(values: torch.Tensor, original: torch.Tensor) -> Any:
    """Return `values` as a parameter, with the attributes that libraries have set on `original`."""
    parameter = nn.Parameter(values, original.requires_grad)
    vars(parameter).update(attributes_of(original))
    return parameter


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        key: value
        for key, value in marks_of(tensor).items()
        if key not in ("sharding", "lineage", "base", "replay")
    }


def meta_of(tensor: ShardedTensor) -> torch.Tensor:
    if isinstance(tensor, ShardedView):
        return tensor.replay(meta_of(tensor.base))
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def not_averaged(gradient: torch.Tensor) -> torch.Tensor:
    """Mark a full gradient that autograd is to hand on as this rank's own."""
    vars(gradient)[_NOT_AVERAGED] = True
    return gradient


def averaged_gradient(
    sharding: Sharding, stride: tuple[int, ...], gradient: torch.Tensor | None
) -> torch.Tensor | None:
    """Average the full gradients that eager code has computed on each rank, as DDP does, and shard them."""
    if gradient is None or hasattr(gradient, _NOT_AVERAGED):
        return gradient
    if has_sharding(gradient, sharding) or gradient.requires_grad:
        return gradient
    full = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.to_dense()
    world, call = sharding.grid.world, f"averaging the gradient of {sharding.name}"
    with world.consistency_check(call):
        pass
    device = torch.device("cpu") if sharding.offloaded else full.device
    with world.abort_on_error(call):
        return sharded(sharding, sharding.grid.mean(call, full), stride, device)


def is_replicated(tensor: torch.Tensor) -> bool:
    return type(tensor) is ShardedTensor and tensor.sharding.replicated


def base_of(tensor: _Tensor) -> _Tensor | ShardedTensor:
    return tensor.base if isinstance(tensor, ShardedView) else tensor


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's local shard, or a plain tensor itself."""
    return local_shard(tensor) if isinstance(tensor, DTensor) else tensor


def _described(tensor: torch.Tensor) -> str:
    return f"{dtype_text(tensor.dtype)}{list(tensor.shape)} on {tensor.device}"
