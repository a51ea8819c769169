"""Record the ATen ops that run on fake tensors as an FX graph.

This is `make_fx` without proxies, and with each node's `Info` filled in as it is made.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.capture.constant_values import ConstantValues
from shardfx.compiler.capture.distributed import Collectives
from shardfx.compiler.capture.fake_results import FakeResults
from shardfx.compiler.capture.kernels import is_custom, op_draws, record_op
from shardfx.compiler.capture.random_ops import drawing
from shardfx.compiler.capture.subclasses import check_storage
from shardfx.compiler.capture.symbolic import Symbols
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.constraint import CONSTRAIN
from shardfx.compiler.ir.graph import Info, Origin, Port, TensorType, call, info, set_info
from shardfx.compiler.ir.operands import map_tensors, tensors_in, written_by
from shardfx.compiler.ir.tensor_classes import is_wrapper
from shardfx.compiler.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    composite_kernel,
    pointerless_fake_mode,
    real_tensors,
    schema,
    storage_id,
    symbolic_settings,
    without_functions,
)

aten = torch.ops.aten
_DEVICE_OF = torch.ops.prim.device.default

# Gives the origin of an op from its name and its tensor operands.
Locate = Callable[[str, Sequence[Tensor]], Origin]


def _declared_batch_norm(args: tuple[Any, ...]) -> tuple[OpOverload, tuple[Any, ...]]:
    """Return the equivalent of a `native_batch_norm` call whose schema declares its writes to buffers."""
    x, weight, bias, mean, variance, training, momentum, eps = args
    if mean is None:
        return aten._native_batch_norm_legit.no_stats, (x, weight, bias, training, momentum, eps)
    if training:
        return aten._native_batch_norm_legit.default, args
    return aten._native_batch_norm_legit_no_training.default, (x, weight, bias, mean, variance, momentum, eps)


_NORMS = (
    aten.native_layer_norm,
    aten.native_group_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
)


def _with_cpu_statistics(result: Sequence[Tensor], operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Real CPU norms give their statistics in the weights' dtype, and fake ones in the input's."""
    dtype = operands[-1].dtype
    statistics = (part if part.dtype == dtype else part.to(dtype) for part in result[1:3])
    return result[0], *statistics, *result[3:]


_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten.convolution)


def _check_one_dtype(operands: Sequence[Tensor]) -> None:
    """Real products refuse mixed dtypes, but fake ones do not, which would leave the error to mid-step."""
    dtypes = list(dict.fromkeys(str(tensor.dtype) for tensor in operands))
    if len(dtypes) > 1:
        raise CompileError(
            f"this multiplies tensors of different dtypes, {' and '.join(dtypes)}. "
            "Convert the input or the weights with .to(dtype)."
        )


class Recorder(TorchDispatchMode):
    """Records while it is `active`. All tensors are on one device, which the graph calls `device`."""

    supports_higher_order_operators = True  # to refuse them in words of our own

    def __init__(self, locate: Locate, device: torch.device, symbols: Symbols | None = None) -> None:
        """With `symbols`, sizes may vary. The graph has SymInts for them until it is finished."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.symbols = symbols
        environment = symbols.environment if symbols else None
        self.fakes = pointerless_fake_mode(environment)
        self.graph = fx.Graph()
        self.device = device
        # Autograd on fake CUDA tensors aborts a process that has no GPU.
        usable = device.type == "cuda" and torch.cuda.is_available()
        self.fake_device = device if usable else torch.device("cpu")
        self.key: Tensor | None = None  # that random ops draw from, if they are to be replaced
        self.collectives: Collectives | None = None
        self.constants: dict[str, Tensor] = {}
        self.known = ConstantValues(symbols)
        self.writes: list[tuple[int, fx.Node]] = []  # the storage that each mutating node changes
        self.read_only: dict[int, str] = {}  # by storage: the error for a write to it
        self._locate = locate
        self._results = FakeResults(self.fakes, self.fake_device, environment)
        # In eager PyTorch a constrained tensor is the tensor itself, but here it has a storage of its own.
        self._twins: dict[int, set[int]] = {}
        self._outdated: set[int] = set()
        # Tensors are kept so that their ids stay theirs.
        self._tracked: list[Tensor] = []
        self._nodes: dict[int, fx.Node] = {}
        self._fakes_of_real: dict[int, tuple[Tensor, Tensor]] = {}
        self._last_placeholder: fx.Node | None = None
        # Layers repeat their types. SymInts have no hash.
        self._type: Callable[..., TensorType] = TensorType if symbols else functools.cache(TensorType)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with symbolic_settings() if self.symbols else contextlib.nullcontext(), self.fakes, self:
            yield

    def forget_tensors(self) -> None:
        self._nodes.clear()
        self._tracked.clear()
        self._fakes_of_real.clear()

    def node(self, tensor: Tensor) -> fx.Node:
        return self._nodes[id(self._fake(tensor))]

    def track(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[id(tensor)] = node
        self._tracked.append(tensor)

    def placeholder(self, kind: TensorType, port: Port | None, real: Tensor | None = None) -> Tensor:
        """A new input of the graph. It also stands in for `real` wherever an op is given that."""
        kind = self.symbols.to_torch(kind) if self.symbols else kind
        fake = self._results.empty(kind)
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            name = f"{port.kind}_{port.name}" if port else "operand"
            node = self._last_placeholder = self.graph.placeholder(name)
        node.target = node.name  # the name has been made an identifier
        with without_functions():
            origin = Origin(phase="backward") if port and port.kind == "result_grad" else Origin()
            node_info = Info(self._type_of(fake), origin, port)
        self.track(fake, set_info(node, node_info))
        if real is not None:
            self._fakes_of_real[id(real)] = real, fake
        return fake

    def _constant(self, real: Tensor) -> Tensor:
        name = str(len(self.constants))
        check_storage("a tensor that this uses", real)
        self.constants[name] = real
        fake = self.placeholder(TensorType.of(real), Port("constant", name), real)
        self.known.add_constant(self.node(fake), fake, self.constants[name])
        return fake

    def _fake(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._nodes:
            return tensor
        if id(tensor) in self._fakes_of_real:
            return self._fakes_of_real[id(tensor)][1]
        if isinstance(tensor, FakeTensor):
            raise CompileError(
                "this uses a tensor that an earlier trace left behind, or that no torch op made. "
                "Keep cached tensors in an attribute of a module, and not in functools.cache or the like."
            )
        fake = self._constant(tensor)
        self.read_only[storage_id(fake)] = (
            "this changes a tensor that the model does not register. Register it with register_buffer."
        )
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_OF and isinstance(args[0], FakeTensor):  # two of every three calls
            return args[0].fake_device
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            raise CompileError(
                f"{func.name()} takes functions as arguments, which cannot be split. "
                "Use plain ops: torch.where for a choice, or scaled_dot_product_attention with a mask."
            )
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass then calls ops on its parts
        if self.key is not None and (draw := drawing(self.key, func, args, kwargs)):
            with self:
                return draw()
        if self.collectives and "c10d" in func.namespace:
            with self:
                return self.collectives.trace(func, args, kwargs)
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        # Autograd takes these apart, but another mode's ops do not pass through autograd.
        if parts := composite_kernel(func, self.fake_device.type):
            with self:
                return parts(*args, **kwargs)
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._constant(args[0])
        if func is aten._efficientzerotensor.default:  # forward-mode AD's, which later ops would shortcut
            func = aten.zeros.default
        if func is aten.native_batch_norm.default:
            func, args = _declared_batch_norm(args)
        operands = tensors_in((args, kwargs))
        if any(id(tensor) not in self._nodes for tensor in operands):
            if torch.is_grad_enabled() and func is not aten.detach.default:
                _refuse_trainable([tensor for tensor in operands if not isinstance(tensor, FakeTensor)])
            args, kwargs = map_tensors((args, kwargs), self._fake)
            operands = tensors_in((args, kwargs))
        if func.overloadpacket in _PRODUCTS and func is func.overloadpacket.default:
            _check_one_dtype(operands)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self.fake_device}
        try:
            result = self._results.call(func, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            with real_tensors():
                value = self.known.evaluate(func, args, kwargs, operands, self.node, error)
            return map_tensors(value, self._constant)
        if self.key is not None and is_custom(func):
            device = self.fake_device
            draws = op_draws(func, args, kwargs, device if device.type == self.device.type else None)
            if any(draws) or schema(func).is_mutable:
                with self:
                    return record_op(func, args, kwargs, result, device, draws)
        if func.overloadpacket in _NORMS and self.fake_device.type == "cpu":
            result = _with_cpu_statistics(result, operands)
        if func in (aten.detach.default, aten.detach_.default, aten.lift_fresh.default):
            self.track(result, self.node(args[0]))
        elif schema(func).is_mutable or tensors_in(result):
            with without_functions():
                self._record(func, args, kwargs, operands, result)
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, operands: Sequence[Tensor], result: Any) -> None:
        name = op.__name__.partition(".")[0]
        origin, results = self._locate(name, operands), tensors_in(result)
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in results):
            raise CompileError("sparse and nested tensors cannot be split. Use dense ones (sparse=False).")
        written = []
        if torch.Tag.inplace_view in op.tags and name not in ("resize_", "resize_as_", "set_"):
            # Like `squeeze_`: no value changes, and the tensor is from now on a view of its former self.
            op = getattr(getattr(aten, name[:-1]), op.__name__.partition(".")[2], None) or aten.transpose.int
        elif schema(op).is_mutable:
            written = written_by(op, args, kwargs)
        node_args, node_kwargs = map_tensors((args, kwargs), self.node)
        if node_kwargs.get("device") is not None:
            node_kwargs["device"] = self.device
        node = call(self.graph, op, node_args, Info(self._type_of(result), origin), node_kwargs)
        self.known.add(node, operands, results, written)
        self._follow_writes(node, operands, results, written)
        if isinstance(result, Tensor):
            self.track(result, node)
            return
        for index, part in enumerate(result or ()):
            if isinstance(part, Tensor):
                node_info = info(node).but(type=self._type_of(part))
                self.track(part, call(self.graph, operator.getitem, (node, index), node_info))

    def _follow_writes(
        self, node: fx.Node, operands: Sequence[Tensor], results: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        if self._outdated and not self._outdated.isdisjoint(map(storage_id, operands)):
            raise CompileError(
                "this reads a tensor that was changed in place across a constrain or an output statement. "
                "Make that change out of place (x = x + y, inplace=False)."
            )
        if node.target is CONSTRAIN:
            source, copy = storage_id(operands[0]), storage_id(results[0])
            self._twins[copy] = self._twins.setdefault(source, {source})
            self._twins[copy].add(copy)
        for storage in map(storage_id, written):
            twins = self._twins.get(storage, {storage})
            for twin in twins & self.read_only.keys():
                raise CompileError(self.read_only[twin])
            self._outdated |= twins - {storage}
            self.writes.append((storage, node))

    def _type_of(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            return self._type(tuple(result.shape), result.dtype, result.stride())
        return tuple(map(self._type_of, result)) if isinstance(result, list | tuple) else None


UNREGISTERED = (
    "this uses a trainable tensor that is not one of the model's parameters, so it would get no gradient. "
    "Make it an nn.Parameter of the model and reach it through its module, or detach() it."
)


def _refuse_trainable(outsiders: Sequence[Tensor]) -> None:
    if any(tensor.requires_grad for tensor in outsiders):
        raise CompileError(UNREGISTERED)
