"""Builds a model without its weights, and later initializes it shard by shard."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import has_views
from shardfx.runtime.model.members import Member, buffers_of, substituted
from shardfx.runtime.model.shards import Shards, write_buffer

# These read no values. Any other use of a placeholder allocates its full tensor.
_DESCRIBING = {torch.Tensor.dim, torch.Tensor.size, torch.Tensor.numel, torch.Tensor.is_floating_point} | {
    getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Return a context in which modules get parameters on the meta device, but real buffers.

    Compile the model, and then fill it with `load_safetensors`, `load` or `init_weights`.
    """
    thread = threading.current_thread()
    meta_copies = WeakIdKeyDictionary()  # so that a parameter that is registered twice stays one

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter) or threading.current_thread() is not thread:
            return parameter
        if parameter not in meta_copies:
            meta_copies[parameter] = _like(parameter, torch.empty_like(parameter, device="meta"))
            if type(meta_copies[parameter]) is nn.Parameter and issubclass(type(parameter), nn.Parameter):
                meta_copies[parameter].__class__ = type(parameter)  # a quantized layer needs its methods
        meta_copy: nn.Parameter = meta_copies[parameter]
        return meta_copy

    # The hook may give a replacement, as its documentation says and its annotation does not.
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def init_weights(shards: Shards, function: Callable[[nn.Module], object], seed: int) -> None:
    """Run `model.apply(function)` on the CPU from one seed on every rank, and keep this rank's shards."""
    with shards.world.consistency_check(f"init_weights(seed={seed})"):
        check_arguments(shards, function, seed)
        substitutes = _Substitutes(shards)

    def initialize(module: nn.Module) -> None:
        with substitutes:
            function(module)
        substitutes.put_all_back()

    try:
        with substitutes.installed(), torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            nn.Module.apply(shards.model, initialize)
    except Exception:
        if substitutes.in_consistency_check:
            raise
        # This reports the error in whichever consistency check the other ranks reach next.
        with shards.world.consistency_check("init_weights"):
            raise
    with shards.world.consistency_check("the end of init_weights"):
        pass


def check_arguments(shards: Shards, function: object, seed: object) -> None:
    if not callable(function) or not isinstance(seed, int):
        raise RunError("init_weights takes a function of one module, and an int as its seed.")
    if not -(2**63) <= seed < 2**64:
        raise RunError("The seed of init_weights must fit in 64 bits, as for torch.manual_seed.")
    shards.check_structure()
    shards.world.host_link.synchronize()


def undo_assignments(
    members: Mapping[str, Member], tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """After `module.bias = nn.Parameter(x)`, put the entry of `tensors` back, and yield its name and `x`."""
    for name, member in members.items():
        for table, key in member.slots:
            if (assigned := table.get(key)) is not tensors[name]:
                _check_replacement(name, tensors[name], assigned, set(map(id, tensors.values())))
                assert assigned is not None
                table[key] = tensors[name]
                yield name, assigned


def has_nan(tensor: torch.Tensor) -> bool:
    """Whether a tensor from the meta device is still unfilled, since it was only read or written in part."""
    return bool(tensor.is_floating_point() and tensor.numel() and tensor.max().isnan())


def _check_replacement(
    name: str, original: torch.Tensor, assigned: torch.Tensor | None, model_ids: Container[int] = ()
) -> None:
    """Raise unless `assigned` can be copied to `original`. `model_ids` are the ids of the model's tensors."""
    if assigned is None or id(assigned) in model_ids:
        change = f"removed or tied {name}"
    elif assigned.shape != original.shape:
        change = f"changed the shape of {name} from {list(original.shape)} to {list(assigned.shape)}"
    else:
        return
    raise RunError(
        f"The function given to init_weights {change}. Change the model's structure before shardfx.compile."
    )


class _Substitutes(TorchFunctionMode):
    """Plain tensors in place of all parameters and buffers, each of which has memory only while it is in use.

    The init function may also write to a module's children, or scale values that it wrote earlier. So
    which tensors it needs shows only as it runs.
    """

    def __init__(self, shards: Shards) -> None:
        super().__init__()
        self.in_consistency_check = False
        self._shards, self._members = shards, {**shards.members, **buffers_of(shards.model)}
        self._real = {name: member.get() for name, member in self._members.items()}
        self._tensors = {name: _like(real, _placeholder(real)) for name, real in self._real.items()}
        self._names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._blank = set(shards.unfilled())
        self._materialized: list[str] = []

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return substituted([(member, self._tensors[name]) for name, member in self._members.items()])

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func not in _DESCRIBING:
            self._materialize(list(self._among([*args, *(kwargs or {}).values()])))
        return func(*args, **(kwargs or {}))

    def put_all_back(self) -> None:
        for name, assigned in undo_assignments(self._members, self._tensors):
            self._tensors[name].data = assigned.detach().cpu()
            if name not in self._materialized:
                self._materialized.append(name)
        for name in list(self._materialized):
            self._put_back(name)

    def _among(self, values: Iterable[Any]) -> Iterator[str]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._among(value)
            elif id(value) in self._names:
                yield self._names[id(value)]

    def _materialize(self, names: list[str]) -> None:
        for name in names:
            if name in self._materialized:
                continue
            for other in list(self._materialized):
                if other not in names and not has_views(self._tensors[other]):
                    self._put_back(other)
            self._tensors[name].data = self._values(name)
            self._materialized.append(name)

    def _values(self, name: str) -> torch.Tensor:
        real, world = self._real[name], self._shards.world
        if name not in self._shards.parameters:
            values: torch.Tensor = real.to("cpu", copy=True)
            return values
        if name in self._blank:
            blank = float("nan") if real.is_floating_point() else 0
            return torch.full(real.shape, blank, dtype=real.dtype, device="cpu")
        self.in_consistency_check = True
        with world.consistency_check(f"init_weights, reading {name}"):
            pass
        full = self._shards.parameters[name].sharding.gather_to_host(self._shards.local(name), None)
        self.in_consistency_check = False
        assert full is not None
        # Gloo holds views of `full` for an unknown time, and `has_views` must give one answer on all ranks.
        return full.clone()

    def _put_back(self, name: str) -> None:
        shards, real, full = self._shards, self._real[name], self._tensors[name]
        _check_replacement(name, real, full)
        if name not in shards.parameters:
            write_buffer(real, full)
        elif (region := shards.regions[name]) is not None:
            shards.local(name).copy_(full[region])
        if not has_nan(full):
            shards.mark_filled([name])
        self._blank.discard(name)
        self._materialized.remove(name)
        full.data = _placeholder(real)


def _placeholder(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `values` as a parameter if `original` is one, with the attributes that libraries gave it."""
    result = nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values
    vars(result).update(vars(original))
    return result
