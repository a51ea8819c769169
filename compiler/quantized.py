"""Turn the tensors inside a frozen quantized weight into plain parameters and buffers of its module.

Storage, gathers, guards and checkpoints then need to know nothing of quantization. A weight holds its *parts*
in one of two ways:

- It is a tensor subclass with `__tensor_flatten__`, as in torchao. The parts replace it, as `_weight_qdata`
  and `_weight_scale`, and reading `module.weight` builds the subclass around them.
- It is a parameter of bitsandbytes, which has the parts among its attributes. Whenever the module gets
  another tensor for a part, such as a shard or a fake tensor, those attributes follow.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.tensor_classes import is_packed, is_wrapper, mark_packed
from shardfx.compiler.pytrees import attributes
from shardfx.compiler.torch_private import mark_as_parameter, own_buffers, own_parameters, set_member_tables

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Path = tuple[str, ...]  # of attributes, from a module

_LARGEST_REPLICATED = 256  # elements. Smaller parts, such as lookup tables, become buffers.
# What bitsandbytes calls the parts in a state dict. The offset is a field of its settings.
_BITSANDBYTES_KEYS = {
    "_weight_absmax": "weight.absmax",
    "_weight_code": "weight.quant_map",
    "_weight_state2_absmax": "weight.nested_absmax",
    "_weight_state2_code": "weight.nested_quant_map",
    "_weight_offset": "",
    "_weight_SCB": "SCB",
}


class _Wrapper(NamedTuple):
    """How to build a tensor subclass from a module's parameters."""

    kind: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    inner: dict[str, _Wrapper | str]

    @property
    def names(self) -> list[str]:
        return [
            name for part in self.inner.values() for name in ([part] if isinstance(part, str) else part.names)
        ]

    def build(self, parameters: Mapping[str, Any]) -> Tensor:
        inner = {
            name: parameters[part] if isinstance(part, str) else part.build(parameters)
            for name, part in self.inner.items()
        }
        built: Tensor = self.kind.__tensor_unflatten__(inner, self.context, self.shape, self.stride)
        return built


def _flatten(tensor: Any, prefix: str, parts: dict[str, Tensor]) -> _Wrapper | str:
    if not is_wrapper(type(tensor)):
        parts[prefix] = tensor
        return prefix
    names, context = tensor.__tensor_flatten__()
    inner = {name: _flatten(getattr(tensor, name), f"{prefix}_{name}", parts) for name in names}
    return _Wrapper(type(tensor), context, tensor.shape, tensor.stride(), inner)


def _tensors_under(fields: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    for name, value in fields.items():
        if isinstance(value, Tensor):
            yield (*path, name), value
        elif len(path) < 3:
            yield from _tensors_under(attributes(value), (*path, name))


def _assign(holder: Any, path: Path, tensor: Tensor) -> None:
    """Set the attribute at `path`. Objects on the way are copied, as the replaced weight shares them."""
    old = vars(holder).get(path[0])
    current = functools.reduce(lambda owner, name: getattr(owner, name, None), path, holder)
    if old is not None and current is not tensor:
        if path[1:]:
            _assign(new := copy.copy(old), path[1:], tensor)
        vars(holder)[path[0]] = new if path[1:] else tensor


def _is_quantized(weight: Any) -> bool:
    if is_wrapper(type(weight)):
        return True
    if not isinstance(weight, nn.Parameter) or weight.requires_grad or is_packed(weight):
        return False
    # Other parameters' attributes are Python state, which a script may assign between steps.
    return hasattr(weight, "_quantize") and any(_tensors_under(vars(weight)))


class QuantizedWeights:
    """The quantized weights of one module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wrappers: dict[str, _Wrapper] = {}
        self.references: dict[Path, str] = {}  # the attributes that hold a member, with its name

    def add(self, key: str, weight: Any, registered: dict[int, Tensor]) -> None:
        """Register the parts of a quantized weight as parameters and buffers of the module.

        `registered` has the parts seen so far, by id, so that modules which share one stay tied.
        """
        module, parts = self.module, dict[str, Tensor]()
        if is_wrapper(type(weight)):
            if weight.requires_grad:
                raise CompileError(
                    f"The {key} of a {type(module).__name__} is a trainable {type(weight).__name__}, which "
                    "cannot be split. Freeze it, or store plain tensors and combine them in forward."
                )
            wrapper = _flatten(weight, f"_{key}", parts)
            assert isinstance(wrapper, _Wrapper)
            self.wrappers[key] = wrapper
            own_parameters(module).pop(key)
        else:
            parts = self._find_references(key, weight)
        for name, part in parts.items():
            is_sharded = key in self.wrappers or part.numel() > _LARGEST_REPLICATED
            new = nn.Parameter(part, requires_grad=False) if is_sharded else part.detach()
            table = own_parameters(module) if is_sharded else own_buffers(module)
            dict.__setitem__(table, name, mark_packed(registered.setdefault(id(part), new)))
        self.bind()

    def _find_references(self, key: str, weight: Tensor) -> dict[str, Tensor]:
        names, parts = {id(weight): key}, {}
        for path, tensor in _tensors_under(vars(weight), (key,)):
            is_weight = len({(other.shape, other.dtype, other.data_ptr()) for other in (tensor, weight)}) == 1
            name = key if is_weight else "_".join(["", key, *(path[2:] or path[1:])])
            if names.setdefault(id(tensor), name) != key:
                parts[names[id(tensor)]] = tensor
        mark_packed(weight)
        if hasattr(self.module, "init_8bit_state"):  # its first call would move the attributes to the module
            self.module.state = copy.copy(self.module.state)
            self.module.init_8bit_state()  # type: ignore[operator]
        for path, tensor in [*_tensors_under(vars(weight), (key,)), *_tensors_under(vars(self.module))]:
            if id(tensor) in names:
                self.references[path] = names[id(tensor)]
        return parts

    def builds(self, table: dict[str, Any], key: Any) -> bool:
        """Whether `key` is a tensor subclass whose parts are in `table`."""
        return key in self.wrappers and dict.__contains__(table, self.wrappers[key].names[0])

    def build(self, table: dict[str, Any], key: str) -> Tensor:
        if not self.builds(table, key):
            raise KeyError(key)
        mark_as_parameter(weight := self.wrappers[key].build(table))
        return weight

    def bind(self) -> None:
        """Point the attributes that hold a part at the tensor that the module has for it now."""
        members = dict(own_parameters(self.module).items()) | own_buffers(self.module)
        for path, name in self.references.items():
            holder, rest = (members[path[0]], path[1:]) if path[0] in members else (self.module, path)
            if holder is not None and (member := members.get(name)) is not None:
                # A reference to the weight itself is to its data, without the methods of its class.
                has_class = nn.Parameter in type(member).__mro__[1:]
                _assign(holder, rest, member.detach() if has_class else member)


class _Table(dict[str, Any]):
    """The parameters or the buffers of a module with quantized weights."""

    parts: QuantizedWeights

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self.parts.builds(self, key)

    def __missing__(self, key: str) -> Tensor:
        return self.parts.build(self, key)

    def __delitem__(self, key: str) -> None:
        for name in self.parts.wrappers[key].names if self.parts.builds(self, key) else [key]:
            super().__delitem__(name)

    def __setitem__(self, key: str, value: Any) -> None:
        if self.parts.builds(self, key):
            del self[key]
        super().__setitem__(key, value)
        if _is_quantized(value):  # as when an adapter is merged
            self.parts.add(key, value, {})
        self.parts.bind()

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self.parts.bind()

    def __reduce__(self) -> Any:
        """A copy gets its items in one go, since its module is not complete by then."""
        return _Table, (), (self.parts, dict(self))

    def __setstate__(self, state: tuple[QuantizedWeights, dict[str, Any]]) -> None:
        self.parts = state[0]
        super().update(state[1])


def quantized_weights(module: nn.Module) -> Any:
    """Return the module's `QuantizedWeights`, or None if it has none."""
    return getattr(own_buffers(module), "parts", None)


def _drop_duplicates(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Leave bitsandbytes' state dict in its own format, which has the parts already."""
    if any(prefix + key in state for key in _BITSANDBYTES_KEYS.values() if key):
        for name in _BITSANDBYTES_KEYS:
            state.pop(prefix + name, None)


def _rename_parts(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Let `load_state_dict` take the libraries' own formats."""
    parts, values = quantized_weights(module), dict[str, Tensor]()
    for key in parts.wrappers:
        if is_wrapper(type(state.get(prefix + key))):
            _flatten(state.pop(prefix + key), f"_{key}", values)
    for name, key in _BITSANDBYTES_KEYS.items():
        if name in parts.references.values() and prefix + key in state:
            values[name] = state.pop(prefix + key)
    kind = getattr(own_parameters(module).get("weight"), "quant_type", None)
    if (settings := state.pop(f"{prefix}weight.quant_state.bitsandbytes__{kind}", None)) is not None:
        offset = json.loads(bytes(settings.tolist())).get("nested_offset")
        values |= {} if offset is None else {"_weight_offset": torch.tensor(offset, dtype=torch.float64)}
    state.update({prefix + name: value for name, value in values.items()})


def _restoring(holder: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(vars(holder).update, dict(vars(holder)))
    undo.callback(vars(holder).clear)


def _prepare_bitsandbytes(module: Any, undo: contextlib.ExitStack) -> None:
    """Bring a layer's weight to the state in which quantizing leaves it."""
    weight = own_parameters(module).get("weight")
    if weight is None or not hasattr(weight, "_quantize") or weight.requires_grad or is_packed(weight):
        return
    _restoring(module, undo)
    _restoring(weight, undo)
    if weight.is_meta and weight.is_floating_point() and not _is_quantized(weight):
        undo.callback(setattr, weight, "data", weight.data)
        # bitsandbytes keeps a table on the device where it first quantizes, which must be a real one.
        type(weight)(torch.ones(1, 64, device="cpu"), requires_grad=False)._quantize("cpu")
        weight._quantize(weight.device)  # which gives the packed shapes, for files to fill
    if hasattr(module, "init_8bit_state") and module.state.CB is not None:
        weight.CB, weight.SCB = module.state.CB, module.state.SCB
    if hasattr(module, "support_avx512bf16_for_cpu"):
        module.support_avx512bf16_for_cpu = False  # with it, evaluation would repack the weight


def take_apart(model: nn.Module, undo: contextlib.ExitStack) -> None:
    """Register the parts of all quantized weights in `model`. Closing `undo` puts the weights back."""
    parts_by_id, weights = dict[int, Tensor](), []
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise CompileError(
                f"{name or 'The model'} is a TorchScript module, whose parameters cannot be replaced by "
                "shards. Use the module itself, without torch.jit.script or torch.jit.trace."
            )
        _prepare_bitsandbytes(module, undo)
        weights += [(module, *item) for item in own_parameters(module).items() if _is_quantized(item[1])]
    for module, key, weight in weights:
        _restoring(module, undo)
        _restoring(weight, undo)
        if not quantized_weights(module):
            parameters, buffers = _Table(own_parameters(module)), _Table(own_buffers(module))
            parameters.parts = buffers.parts = QuantizedWeights(module)
            set_member_tables(module, parameters, buffers)
            undo.callback(module.register_state_dict_post_hook(_drop_duplicates).remove)
            undo.callback(module.register_load_state_dict_pre_hook(_rename_parts).remove)
        quantized_weights(module).add(key, weight, parts_by_id)


def with_weights_taken_apart(
    *, lasting: bool
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Decorate a function whose first argument is `model`. If `lasting`, only an error undoes the change."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with contextlib.ExitStack() as undo:
                if isinstance(model := args[0] if args else kwargs.get("model"), nn.Module):
                    take_apart(model, undo)
                result = function(*args, **kwargs)
                if lasting:
                    undo.pop_all()
                return result

        return call

    return decorate
