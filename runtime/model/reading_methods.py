"""Runs the methods that read all of a model, such as `generate`, on full weights that are gathered once.

They are wrapped on the model itself, because scripts and trainers call them on the unwrapped model.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import WriteWatch
from shardfx.compiler.ir.operands import map_tensors
from shardfx.compiler.torch_private import version
from shardfx.runtime.cluster.lone_reads import Wanted
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.members import parameters_of, substituted
from shardfx.runtime.model.reads import TensorRead, gather_all, require_readable, sharded_among
from shardfx.runtime.model.tensor import ShardedTensor, as_parameter, averaged_gradient

# How much of a GPU's free memory, or of a rank's part of the host's memory, the full weights may take.
_GPU_FRACTION, _HOST_FRACTION = 0.5, 0.25
_WATCH = WriteWatch()  # for writes through `.data`, which change no version


class ForwardRead(TensorRead):
    """The weights for a forward call. A rank that is alone fetches them once for all of its batches."""

    def __init__(
        self,
        world: World,
        parameters: Mapping[str, ShardedTensor],
        compute_dtype: Callable[[Tensor], torch.dtype],
    ) -> None:
        super().__init__(())
        self._world, self._parameters, self._compute_dtype = world, parameters, compute_dtype

    def digest(self) -> int:
        return self._world.number

    def wanted(self) -> list[Wanted]:
        if self._key() not in self._world.reads.cache and _have_room_for(list(self._parameters.values())):
            self.tensors = list(sharded_among(self._parameters.values()))
        return super().wanted()

    def run_alone(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the model eagerly. Weights that do not fit at once are fetched at each use."""
        cache, parameters = self._world.reads.cache, list(self._parameters.values())
        is_local_and_uncached = not sharded_among(parameters) and self._key() not in cache
        if self.tensors or (is_local_and_uncached and _have_room_for(parameters)):
            cache[self._key()] = {
                id(weight): self.full(weight).to(self._world.device, self._compute_dtype(weight))
                for weight in parameters
            }
        args = list(map(self._upload, args))
        kwargs = {key: self._upload(value) for key, value in kwargs.items()}
        with _with_full_weights(model, cache.get(self._key(), {}), "A forward call on one rank"):
            return model(*args, **kwargs)

    def _upload(self, value: Any) -> Any:
        is_plain = type(value) in (Tensor, list, tuple, dict)
        return map_tensors(value, self._world.upload) if is_plain else value

    def _key(self) -> tuple[Any, ...]:
        return tuple(
            (id(weight), weight.lineage.digest, version(weight)) for weight in self._parameters.values()
        )


def wrap_reading_methods(model: nn.Module) -> list[str]:
    """Wrap the model's `state_dict`, `generate` and `save_pretrained`, and return the names wrapped."""
    wrapped = []
    for name in _WRAPPERS:
        # An unpickled model has the class's own method as an attribute.
        if callable(function := getattr(type(model), name, None)):
            method = types.MethodType(function, model)
            if vars(model).get(name, method) == method:
                vars(model)[name] = _ReadingMethod(model, name)
                wrapped.append(name)
    return wrapped


class _ReadingMethod:
    def __init__(self, model: nn.Module, name: str) -> None:
        self.__self__, self.__name__ = model, name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(getattr(type(self.__self__), self.__name__), self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _WRAPPERS[self.__name__](self.__self__, self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _ReadingMethod:
        return _ReadingMethod(copy.deepcopy(self.__self__, memo), self.__name__)

    def __reduce__(self) -> Any:
        """Pickle as the plain method, so that the model loads without shardfx."""
        return getattr, (self.__self__, self.__name__)


def _state_dict(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    state = method(*args, **kwargs)
    if not kwargs.get("keep_vars"):  # which asks for the parameters themselves, not for values to save
        require_readable(state)
    return state


def _generate(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `generate` on gathered weights if they fit, so that each rank may stop at its own last token."""
    tensors: list[Tensor] = list(model.parameters())
    parameters = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    can_gather = not torch.compiler.is_compiling() and _have_room_for(parameters)
    full_tensors = gather_all("generate", parameters) if can_gather else {}
    full_tensors = {
        key: full.to(parameters[0].sharding.grid.world.device) for key, full in full_tensors.items()
    }
    with _with_full_weights(model, full_tensors, "generate"):
        return method(*args, **kwargs)


def _save_pretrained(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    state = kwargs.get("state_dict")
    tensors = sharded_among(model.parameters() if state is None else state.values())
    full_tensors = gather_all("save_pretrained", tensors, on_host=True)
    if state is not None:
        full_state = {key: full_tensors.get(id(value), value) for key, value in state.items()}
        return method(*args, **kwargs | {"state_dict": full_state})
    with _with_full_weights(model, full_tensors, "save_pretrained"):
        return method(*args, **kwargs)


_WRAPPERS = {"state_dict": _state_dict, "generate": _generate, "save_pretrained": _save_pretrained}


def _have_room_for(parameters: Sequence[ShardedTensor]) -> bool:
    """Return whether the device has room for the full weights that are not on it yet."""
    device = parameters[0].sharding.grid.world.device if parameters else torch.device("cpu")
    missing = [weight for weight in parameters if weight.device != device or not weight.sharding.replicated]
    if not missing:
        return True
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room_bytes = _GPU_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)
    else:
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        room_bytes = _HOST_FRACTION * host_bytes / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return sum(parameter.numel() * parameter.element_size() for parameter in missing) <= room_bytes


@contextlib.contextmanager
def _with_full_weights(model: nn.Module, full_tensors: Mapping[int, Tensor], call: str) -> Iterator[None]:
    """Replace parameters by `full_tensors`, which are keyed by their ids, for the duration of the block."""
    replaced = []
    with torch.inference_mode(False):
        for member in parameters_of(model).values() if full_tensors else ():
            if id(parameter := member.get()) in full_tensors:
                full = as_parameter(full_tensors[id(parameter)], parameter)
                if full.requires_grad:
                    full.register_hook(functools.partial(_pass_gradient_on, parameter))
                replaced.append((member, full))
    stamps = [((version(full), full.data_ptr()), _WATCH.before(full)) for _, full in replaced]
    with substituted(replaced):
        yield
    for (member, full), (stamp, fingerprint) in zip(replaced, stamps, strict=True):
        message = (
            f"{call} wrote to {member.names[0]}, but it runs on a gathered copy of the weights. Run it "
            "on every rank, inside `with sharded.unsharded(write_back=True) as model:`."
        )
        is_changed = (version(full), full.data_ptr()) != stamp
        if is_changed or (fingerprint and _WATCH.has_changed(full, fingerprint, message)):
            raise RunError(message)


def _pass_gradient_on(parameter: ShardedTensor, gradient: Tensor) -> None:
    torch.autograd.backward(
        parameter, averaged_gradient(parameter.sharding, parameter.stride(), gradient.to(parameter.device))
    )
