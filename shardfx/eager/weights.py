"""Gives eager code its weights as plain tensors, gathered when it reads them and freed soon afterwards.

While a call runs, each module has a table of parameters that gathers on access. So code may read any weight
by any route, such as a tied head's or one inside a compiled module. Autograd saves a reference in place of a
gathered weight, and backward gathers it again.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardfx.compiler.ir.tensor_classes import class_of
from shardfx.compiler.quantized import quantized_weights
from shardfx.compiler.torch_private import (
    hidden_from_dynamo,
    own_parameters,
    saved_tensors_hooks_in_force,
    set_parameter_table,
    version,
)
from shardfx.eager.parts import weight_units
from shardfx.eager.rounds import BUCKET_BYTES, Rounds
from shardfx.eager.transfers import Transfers
from shardfx.eager.writes import Writes, refusal
from shardfx.runtime.model.tensor import attributes_of
from shardfx.steps.calls import Steps

Key = tuple[str, bool]  # a parameter's first name, and whether this is its full or its local layout
_PARAMETERS = WeakIdKeyDictionary()  # the one that each weight stands for


class Weight(nn.Parameter):
    """A parameter as eager code sees it. Writes through `.data` count as versions, so they show at once."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @property
    def grad(self) -> Any:
        """The parameter's own, since this tensor lives for one call."""
        return Tensor.grad.__get__(_PARAMETERS.get(self, self))  # type: ignore[union-attr]

    @grad.setter
    def grad(self, value: Any) -> None:
        Tensor.grad.__set__(_PARAMETERS.get(self, self), value)  # type: ignore[union-attr]


@dataclass(eq=False)
class CallContext:
    """What the weights need to know of the call that is running, in its forward or in its backward."""

    stored: Mapping[str, Tensor]
    syncs: bool
    resume: Callable[[CallContext], None]  # called before any work of its backward
    token: Tensor | None = None  # which every gradient's path leads to, if the call has a backward
    split_stacks: Collection[str] = ()  # the stacks that run layer by layer


@dataclass
class _Held:
    """A gathered unit."""

    values: dict[Key, Tensor]
    weights: dict[Key, Tensor] = field(default_factory=dict)  # the same, as part of the autograd graph


class _Reference(NamedTuple):
    """Saved for backward in place of a view of a gathered weight."""

    call: CallContext
    key: Key
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class Weights:
    call: CallContext

    def __init__(self, steps: Steps) -> None:
        shards, spec = steps.shards, steps.compiler.spec
        self._shards, self.transfers = shards, Transfers(shards, spec)
        names = {id(parameter): name for name, parameter in shards.parameters.items()}
        self._unit_of: dict[str, int] = {}
        self._units: list[list[str]] = []
        for prefix, recurse in weight_units(shards.model).items():
            members = (
                names[id(parameter)] for parameter in shards.model.get_submodule(prefix).parameters(recurse)
            )
            self._add_unit([name for name in members if name not in self._unit_of])
        self._add_unit([name for name in shards.parameters if name not in self._unit_of])  # the empty ones
        self.rounds = Rounds(steps, self.transfers, self._units)
        self._tables = {
            module: (_QuantizedTable if quantized_weights(module) else _Table)(self, module, names)
            for module in shards.model.modules()
            if own_parameters(module)
        }
        is_split = any(self.transfers.to_local.values()) or any(self.transfers.to_full.values())
        self._regathers = is_split and spec.fsdp_stage not in (1, 2) and not spec.pipeline
        self.gathers_on_access = True
        self._held: dict[int, _Held] = {}
        self._gathers: Counter[int] = Counter()
        self.writes = Writes(shards)
        # A weight that the code still holds stays the same object, so that `parameters()` sees ties.
        self._alive: weakref.WeakValueDictionary[Key, Tensor] = weakref.WeakValueDictionary()
        self._copies: weakref.WeakKeyDictionary[Any, tuple[Key, int]] = weakref.WeakKeyDictionary()

    def _add_unit(self, names: list[str]) -> None:
        if names:
            self._unit_of |= dict.fromkeys(names, len(self._units))
            self._units.append(names)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Give the modules tables that gather."""
        for module, table in self._tables.items():
            set_parameter_table(module, table)
        try:
            yield
        finally:
            # The call's token leads back here, in a cycle that the garbage collector cannot see.
            self.switch_to(CallContext({}, True, lambda _: None))
            self.writes.clear()
            for module, table in self._tables.items():
                set_parameter_table(module, table.original)
                table.reset()

    @contextlib.contextmanager
    def gathering(self, on_access: bool) -> Iterator[None]:
        """Without `on_access`, the tables give their shards, as shardfx's own code expects."""
        before, self.gathers_on_access = self.gathers_on_access, on_access
        try:
            yield
        finally:
            self.gathers_on_access = before

    def switch_to(self, call: CallContext) -> None:
        self._held.clear()
        self._gathers.clear()
        self._alive.clear()
        self.call, self.rounds.stored = call, call.stored

    def take_writes(self) -> dict[str, Tensor]:
        """Return the new values of the weights that the code has written to."""
        self._held.clear()
        for module, table in self._tables.items():
            if table.is_changed():
                raise refusal(f"of a {type(module).__name__}", "to another tensor")
        return self.writes.take()

    def tables_of(self, module: nn.Module) -> list[_Table]:
        return [self._tables[inner] for inner in module.modules() if inner in self._tables]

    @hidden_from_dynamo
    def weight(self, name: str, full: bool) -> Tensor:
        """Return a weight whose gradient will be averaged into the parameter's."""
        key, unit = (name, full and self._is_split_locally(name)), self._unit_of[name]
        if unit not in self._held or key not in self._held[unit].weights:
            self._make_weights(key, unit)
        weight = self._held[unit].weights[key]
        if full:
            self.writes.lend(name, weight, self.call.stored.get(name))
        return weight

    def _make_weights(self, key: Key, unit: int) -> None:
        # Also if this read is under `no_grad`, since the next one gets the same tensor.
        with torch.inference_mode(False), torch.enable_grad():
            value, held = self._value(key), self._held[unit]
            if key[1]:
                weights = {key: _ToFull.apply(self, key[0], value, self.weight(key[0], full=False))}  # type: ignore[no-untyped-call]
            else:
                weights = self._track(unit, held)
        for weight_key, weight in weights.items():
            parameter = _PARAMETERS[weight] = self._shards.parameters[weight_key[0]]
            vars(weight).update(attributes_of(parameter))
            weight.__class__ = class_of(parameter) or Weight
            held.weights[weight_key] = self._alive.setdefault(weight_key, weight)

    def saving_references(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which autograd does not keep gathered weights alive."""
        if not self._regathers:
            return contextlib.nullcontext()
        pack_other, unpack_other = saved_tensors_hooks_in_force() or (_pack, _unpack)

        def pack(tensor: Tensor) -> Any:
            is_plain = type(tensor) is Tensor or isinstance(tensor, nn.Parameter)
            if is_plain and tensor.layout is torch.strided and not tensor.is_conj():
                key, start = self._copies.get(tensor.untyped_storage(), (None, 0))
                if key and tensor.dtype == self.transfers.local[key[0]].dtype:
                    self.writes.regathered.add(key[0])
                    offset = int(tensor.storage_offset()) - start
                    return _Reference(self.call, key, tensor.shape, tensor.stride(), offset)
            return pack_other(tensor)

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _Reference):
                return unpack_other(saved)
            saved.call.resume(saved.call)
            value = self._value(saved.key)
            return value.as_strided(saved.shape, saved.stride, value.storage_offset() + saved.offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _is_split_locally(self, name: str) -> bool:
        return bool(self.transfers.to_full[name] or self.transfers.local[name].owner)

    def _value(self, key: Key) -> Tensor:
        (name, full), unit = key, self._unit_of[key[0]]
        if unit not in self._held:
            # A small unit that the code keeps coming back to, like a recurrent cell's, stays.
            for other in list(self._held):
                sizes = (self._shards.parameters[member].nbytes for member in self._units[other])
                if self._gathers[other] < 2 or sum(sizes) > BUCKET_BYTES:
                    del self._held[other]
            self.writes.free_unused()
            self._gathers[unit] += 1
            gathered, self._held[unit] = self.rounds.gather(unit), _Held({})
            for member in self._units[unit]:
                self._keep((member, False), gathered.get(member))
        held = self._held[unit]
        if full and key not in held.values:
            self.rounds.join_peers(f"the full {name}", {})
            with self._shards.world.abort_on_error(f"gathering {name}"):
                self._keep(key, self.transfers.full(name, held.values[name, False]))
        return held.values[key]

    def _keep(self, key: Key, value: Tensor | None) -> None:
        name, held = key[0], self._held[self._unit_of[key[0]]]
        if key[1] == self._is_split_locally(name) and (lent := self.writes.lent(name)) is not None:
            value = lent.detach()
        elif value is None:  # on another stage
            value = torch.empty(0, dtype=self.transfers.local[name].dtype, device=self._shards.world.device)
        elif value is not self.call.stored.get(name) and value.numel():
            value = in_memory_order(value, self._shards.parameters[name].stride())
            self._copies[value.untyped_storage()] = key, int(value.storage_offset())
        held.values[key] = value

    def _track(self, unit: int, held: _Held) -> dict[Key, Tensor]:
        weights: dict[Key, Tensor] = {
            (name, False): Weight(held.values[name, False], requires_grad=False) for name in self._units[unit]
        }
        trained = {
            key: weight for key, weight in weights.items() if self._shards.parameters[key[0]].requires_grad
        }
        if trained and self.call.token is not None:
            tracked = _FromStored.apply(self, unit, trained, self.call.token)  # type: ignore[no-untyped-call]
            weights |= zip(trained, tracked, strict=True)
        return weights


def in_memory_order(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    """Return `tensor`, or a dense copy whose dims lie in memory as under `stride`."""
    order = sorted(range(tensor.dim()), key=lambda dim: -stride[dim])
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Table(dict[str, Any]):
    """Takes the place of a module's parameters. It holds their shards, and gives out their weights."""

    def __init__(self, weights: Weights, module: nn.Module, names: Mapping[int, str]) -> None:
        super().__init__(original := own_parameters(module))
        self._quantized = quantized_weights(module)
        self._weights, self.original, self._names = weights, original, names
        self.first_names = [names[id(value)] for value in original.values() if id(value) in names]

    def _gathered(self, value: Any) -> Any:
        name = self._names.get(id(value)) if self._weights.gathers_on_access else None
        return value if name is None else self._weights.weight(name, full=True)

    def __getitem__(self, key: str) -> Any:
        return self._gathered(super().__getitem__(key))

    def __setitem__(self, key: str, value: Any) -> None:
        # `torch.func.functional_call` puts back the weight that it has read.
        name = self._names.get(id(self.original.get(key)))
        is_own = name and any(self._weights._alive.get((name, full)) is value for full in (False, True))
        super().__setitem__(key, self.original[key] if is_own and value is not None else value)

    def get(self, key: str, default: Any = None) -> Any:
        return self._gathered(super().get(key, default))

    def values(self) -> Any:
        return map(self._gathered, super().values()) if self._weights.gathers_on_access else super().values()

    def items(self) -> Any:
        return zip(self, self.values(), strict=True) if self._weights.gathers_on_access else super().items()

    def is_changed(self) -> bool:
        own, original = super().values(), self.original.values()
        return len(own) != len(original) or any(map(operator.is_not, own, original))

    def reset(self) -> None:
        if self.is_changed():
            self.clear()
            self.update(self.original)


class _QuantizedTable(_Table):
    """Also puts a quantized weight together, from its gathered parts."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._quantized.builds(self, key)

    def __missing__(self, key: str) -> Any:
        return self._quantized.build(self, key)

    def __getitem__(self, key: str) -> Any:
        if self._weights.gathers_on_access:
            self._quantized.bind()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._quantized.bind()

    def reset(self) -> None:
        super().reset()
        self._quantized.bind()


class _FromStored(torch.autograd.Function):
    """Makes a unit's local weights differentiable. Its backward hands their gradients to the rounds."""

    @staticmethod
    def forward(ctx: Any, weights: Weights, unit: int, trained: Mapping[Key, Tensor], token: Tensor) -> Any:
        ctx.rounds, ctx.call, ctx.unit = weights.rounds, weights.call, unit
        ctx.names = [name for name, _ in trained]
        ctx.set_materialize_grads(False)
        return tuple(trained.values())

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ctx.call.resume(ctx.call)
        pairs = zip(ctx.names, grads, strict=True)
        gradients = {name: grad.detach().to_dense() for name, grad in pairs if grad is not None}
        ctx.rounds.reduce(ctx.unit, gradients, ctx.call.syncs)
        return None, None, None, None


class _ToFull(torch.autograd.Function):
    """All ranks of a data shard compute the same full gradient, so each keeps its own part."""

    @staticmethod
    def forward(ctx: Any, weights: Weights, name: str, full: Tensor, local: Tensor) -> Tensor:
        shards = weights._shards
        ctx.region = weights.transfers.local[name].region(shards.mesh, shards.world.rank)
        ctx.set_materialize_grads(False)
        return Weight(full, requires_grad=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None:
            grad = grad.new_empty(0) if ctx.region is None else grad.to_dense()[ctx.region]
        return None, None, None, grad


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    # As without hooks, backward sees what is assigned to a parameter's `.data` meanwhile.
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach(), version(tensor)


def _unpack(saved: tuple[Tensor, int]) -> Tensor:
    """Under any hooks, torch leaves this check out."""
    tensor, before = saved
    if version(tensor) != before:
        raise RuntimeError(
            f"A {tensor.dtype} tensor of shape {list(tensor.shape)} that is needed for gradient computation "
            "has been modified by an inplace operation. torch.autograd.set_detect_anomaly(True) shows which."
        )
    return tensor
