"""Run one call of a model with fake tensors in place of its own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from shardfx.compiler.capture.attention_backends import AttentionBackends
from shardfx.compiler.capture.call import Call, Loss
from shardfx.compiler.capture.constraints import ACTIVE, Constraints
from shardfx.compiler.capture.distributed import Collectives
from shardfx.compiler.capture.errors import refusal
from shardfx.compiler.capture.gradients import Gradients
from shardfx.compiler.capture.grouped_matmuls import GroupedMatmuls
from shardfx.compiler.capture.kernels import OpaqueFunctions
from shardfx.compiler.capture.module_calls import forward_code, hooked
from shardfx.compiler.capture.origins import Origins
from shardfx.compiler.capture.overrides import Replacements
from shardfx.compiler.capture.precision import parameter_dtype, precision
from shardfx.compiler.capture.random_ops import numbered_sites
from shardfx.compiler.capture.recorder import UNREGISTERED, Recorder
from shardfx.compiler.capture.subclasses import check_storage, copy_attributes
from shardfx.compiler.capture.symbolic import Symbols
from shardfx.compiler.capture.value_reads import ValueReads
from shardfx.compiler.capture.value_reads.layerdrop import LayerDrop
from shardfx.compiler.capture.value_reads.one_sided import Assumption
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Port, TensorType
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.queries import is_cast
from shardfx.compiler.ir.trace import WITH_BACKWARD, WITH_LOSS
from shardfx.compiler.pytrees import flatten
from shardfx.compiler.spec import Spec
from shardfx.compiler.torch_private import (
    FakeTensor,
    autograd_number,
    has_hooks,
    mark_as_parameter,
    own_buffers,
    own_parameters,
    real_tensors,
    storage_id,
    tracing_settings,
)

KEY = Port("key", "key")
_DIRECT_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_READ_ONLY = {
    "param": "this changes the parameter {name} in place. Change parameters between steps instead.",
    "input": "this changes the input {name} in place, which the caller would not see. Use {name}.clone().",
}
_UNHOOKED = (
    "this calls the forward of {name} through its class or a method that was stored earlier, where the "
    "spec's `output` statement cannot reach its result. Call the module, or use shardfx.constrain."
)


def _refuse_pointer(tensor: Tensor) -> int:
    if isinstance(tensor, FakeTensor):
        raise CompileError(
            "this takes a tensor's address, as a Triton or C kernel's launch does, and a trace cannot record "
            "what such a kernel computes. Launch it inside a torch.autograd.Function that takes tensors and "
            "plain values, or inside a torch.library.custom_op that has a fake implementation."
        )
    return tensor.data_ptr()


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def run_model(
    model: nn.Module, loss: Loss | None, call: Call, arguments: Any = None
) -> tuple[Any, Tensor | None]:
    """Run the model and the loss. Return the user's result and the scalar loss, if there is one.

    If given, `arguments` replace those of `call`.
    """
    args, kwargs = arguments or call.arguments()
    if call.mode not in WITH_LOSS:
        return model(*args, **kwargs), None
    if loss is not None:
        result = loss(model, *args, **kwargs)
        scalar = result[0] if isinstance(result, tuple) and len(result) == 2 else result
        problem = f"the loss function gives {_summary(scalar)}, which is not a scalar. "
        fix = "Return a scalar such as the mean, or (scalar, aux)."
    else:
        output = model(*args, **kwargs)
        field = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        result = scalar = output if field is None else field
        what = "output" if field is None else "loss field"
        problem = f"the model's {what} is {_summary(scalar)}, which is not a scalar loss. "
        fix = "Pass the labels that make it return one, or pass loss=lambda model, ...: scalar to compile."
    if not isinstance(scalar, Tensor) or scalar.numel() != 1:
        raise CompileError(problem + fix)
    return result, scalar


def _seed_results(result: Any, recorder: Recorder) -> dict[Tensor, Tensor]:
    """A new input of the graph for the gradient of each of `result`'s tensors that has one."""
    leaves: dict[str, object] = {}
    flatten(result, "result", leaves)
    tensors = dict.fromkeys(leaf for leaf in leaves.values() if isinstance(leaf, Tensor))
    return {
        tensor: recorder.placeholder(
            TensorType(tuple(tensor.shape), tensor.dtype), Port("result_grad", str(at))
        )
        for at, tensor in enumerate(tensors)
        if tensor.requires_grad
    }


@dataclass(frozen=True)
class RunResult:
    result: Any
    grads: dict[Port, Tensor]
    buffers: list[fx.Node]  # the changed ones before backward, which may change them again
    exchanged: list[Tensor]  # what forward's collectives gave


class ModelRun:
    """Traces calls of a model into one recorder. It leaves fake tensors in it, for `Snapshot` to undo."""

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        loss: Loss | None,
        spec: Spec,
        mesh: Mesh,
        device: torch.device,
        drop: LayerDrop,
        assumption: Assumption,
    ) -> None:
        self._drop, self._assumption = drop, assumption
        self.model, self.call, self.loss, self.spec = model, call, loss, spec
        self.origins = Origins(model, entry=ModelRun.run.__code__)
        self.constraints = Constraints(model, spec, mesh)
        self.recorder = Recorder(self.origins.here, device, Symbols() if call.varying else None)
        self.collectives = self.recorder.collectives = Collectives(
            mesh, spec.data_axes if call.per_rank else None
        )
        self.originals: dict[Port, Tensor] = {Port("param", name): p for name, p in model.named_parameters()}
        self.originals |= {Port("buffer", name): b for name, b in model.named_buffers()}
        self._refuse_hooks(self.originals)
        ports = {id(tensor): port for port, tensor in self.originals.items()}
        # Every place where a module holds one of them.
        self.slots = [
            (table, key, ports[id(tensor)])
            for module in model.modules()
            for table in (own_parameters(module), own_buffers(module))
            for key, tensor in table.items()
            if tensor is not None
        ]
        self.fakes_by_port: dict[Port, Tensor] = {}
        self.grads_read: dict[str, None] = {}
        self.opaque_functions: Collection[type] = ()
        self.collectives.replace_sync_batch_norms(model)

    def close(self) -> None:
        """A run lies in reference cycles, which would keep a whole model alive after it has been sharded."""
        self.originals.clear()
        self.recorder.forget_tensors()

    def _refuse_hooks(self, tensors: Mapping[Port, Tensor]) -> None:
        for port, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise CompileError(f"{port.name} has no shape yet. Call the model once before compiling it.")
            if port.kind == "param" and self.call.mode == "train" and has_hooks(tensor):
                raise CompileError(
                    f"the parameter {port.name} has a tensor hook, which forward_backward would not run. "
                    "Compile with autograd=True and call loss.backward(), or remove the hook and change "
                    ".grad after forward_backward."
                )

    def swap_in(self) -> None:
        """Give the model new fake tensors, as for a new call."""
        recorder, previous = self.recorder, self.fakes_by_port
        self.fakes_by_port = {}
        inputs = {Port("input", name): tensor for name, tensor in sorted(self.call.tensors.items())}
        for port, real in (self.originals | inputs).items():
            stride = real.stride() if port.kind == "param" else None
            shape = self.call.shapes[port.name] if port.kind == "input" else tuple(real.shape)
            dtype = parameter_dtype(self.spec, real) if port.kind == "param" else real.dtype
            kind = TensorType(shape, dtype, stride)
            fake = recorder.placeholder(kind, port, None if port.kind == "input" else real)
            if port.kind == "param":
                mark_as_parameter(fake)
            if port.kind in _READ_ONLY:
                recorder.read_only[storage_id(fake)] = _READ_ONLY[port.kind].format(name=port.name)
            self.fakes_by_port[port] = fake.requires_grad_(real.requires_grad)
            if port.kind != "input":
                check_storage(port.name, real)
                copy_attributes(fake, real)
        self.fakes_by_port[KEY] = recorder.key = recorder.placeholder(TensorType((), torch.int64), KEY)
        with recorder.active():  # the table of a quantized layer makes an alias of its weight
            for table, key, port in self.slots:
                if not previous or self._fits(table.get(key), port):
                    table[key] = self.fakes_by_port[port]

    def _fits(self, value: Any, port: Port) -> bool:
        """Whether `value` can be the next value of `port`. Otherwise it is Python state, like a cache."""
        old = self.fakes_by_port[port]
        return isinstance(value, Tensor) and (value.shape, value.dtype) == (old.shape, old.dtype)

    def changed_buffers(self) -> dict[str, Tensor]:
        written = {storage for storage, _ in self.recorder.writes}
        changed = {}
        for table, key, port in self.slots:
            value, old = table.get(key), self.fakes_by_port[port]
            if port.kind == "buffer" and self._fits(value, port):
                assert value is not None
                if value is not old or storage_id(old) in written:
                    changed[port.name] = value
        return changed

    def strays(self) -> list[tuple[str, Tensor]]:
        """Return the parameters and buffers that the call created, other than buffers' updated values."""
        slots = {(id(table), key): port for table, key, port in self.slots}
        strays = []
        for prefix, module in self.model.named_modules():
            for table in (own_parameters(module), own_buffers(module)):
                for key, value in table.items():
                    port = slots.get((id(table), key))
                    if value is None or (port and value is self.fakes_by_port[port]):
                        continue
                    is_parameter = table is own_parameters(module)
                    if is_parameter or not (port and self._fits(value, port)):
                        strays.append((f"{prefix}.{key}" if prefix else key, value))
        return strays

    def _assign_data(self, tensor: Tensor, value: Tensor) -> None:
        source, new = self.recorder.node(tensor), self.recorder.node(value)
        if new is source:
            return
        is_own = isinstance(tensor, FakeTensor) and isinstance(tensor, nn.Parameter)
        if is_own and not tensor.requires_grad and is_cast(new) and new.args[0] is source:
            # bitsandbytes casts a frozen bias in this way. The stored one keeps its dtype.
            tensor.data = value
            self.recorder.track(tensor, new)
            return
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            raise CompileError("this assigns another shape or dtype to .data. Assign a new tensor instead.")
        tensor.data.copy_(value.detach())

    def _is_state(self, tensor: Tensor) -> bool:
        state = (fake for port, fake in self.fakes_by_port.items() if port.kind in ("param", "buffer"))
        return storage_id(tensor) in map(storage_id, state)

    def _reading(self, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call a method that reads a real tensor's memory without dispatching an op, and record the read."""
        if isinstance(tensor, FakeTensor):
            return method(tensor, *args, **kwargs)
        self.recorder.known.record_read([tensor])
        with real_tensors():
            return method(tensor, *args, **kwargs)

    @contextlib.contextmanager
    def _tracing(self, grads: Gradients) -> Iterator[ValueReads]:
        backends = AttentionBackends(self.origins)
        recorder = self.recorder
        functions = OpaqueFunctions(
            self.opaque_functions, recorder.fake_device, recorder.symbols, self._is_state
        )
        token = ACTIVE.set(self.constraints)
        reads = ValueReads(self.model, self.recorder, self.origins, self._drop, self._assumption)
        replacements = reads.replacements | {Tensor.data.__set__: self._assign_data}  # type: ignore[attr-defined]
        replacements[Tensor.data_ptr] = _refuse_pointer
        replacements |= grads.replacements | {
            function: functools.partial(self._reading, function) for function in _DIRECT_READS
        }
        modules = dict(self.model.named_modules())
        try:
            with (
                # A `forward` that is not a plain method needs a wrapper, for `Origins` to see its module.
                hooked(item for item in modules.items() if item[0] and not forward_code(item[1])),
                hooked(
                    (item for item in modules.items() if item[0] in self.constraints.modules),
                    leave=self.constraints.on_output,
                ),
                reads.following(),
                tracing_settings(),
                torch.set_grad_enabled(self.call.mode in WITH_BACKWARD),
                torch.autograd.set_multithreading_enabled(False),
                functions.active(),
                self.recorder.active(),
                numbered_sites(),
                GroupedMatmuls(self.spec, traced=True),
                Replacements(self.recorder.device, backends, replacements),
            ):
                yield reads
        finally:
            ACTIVE.reset(token)
            torch.clear_autocast_cache()
            self.origins.release_frames()

    def run(self, backward: bool, watch: TorchFunctionMode | None = None) -> RunResult:
        """`watch` sees the calls of the forward pass."""
        inputs = {port.name: fake for port, fake in self.fakes_by_port.items() if port.kind == "input"}
        self.origins.phase = "forward"
        self.collectives.results.clear()
        leaves = {
            Port("grad", port.name): fake for port, fake in self.fakes_by_port.items() if port.kind == "param"
        }
        if self.call.mode == "autograd":
            leaves |= {Port("input_grad", name): fake for name, fake in inputs.items()}
        grads = Gradients(leaves, self.originals)
        grads.read = self.grads_read
        grads.watch()
        with self._tracing(grads) as reads:
            with precision(self.spec, self.recorder.fake_device), watch or contextlib.nullcontext():
                result, loss = run_model(self.model, self.loss, self.call.with_tensors(inputs))
            self._refuse_hooks(self.fakes_by_port)
            for name, origin in self.origins.unhooked.items():
                if name in self.constraints.modules:
                    raise refusal(origin, _UNHOOKED.format(name=name))
            checked = reads.with_checks(result)
            buffers = [self.recorder.node(value) for value in self.changed_buffers().values()]
            exchanged = list(self.collectives.results)
            if not backward:
                return RunResult(checked, {}, buffers, exchanged)
            if loss is not None and not loss.requires_grad:
                raise CompileError(
                    "the loss depends on no trainable parameter. Unfreeze one, or call evaluate."
                )
            roots = _seed_results(result, self.recorder) if loss is None else {loss: None}
            # A gradient penalty may have the input itself require one, to take it with `autograd.grad`.
            marked = [fake for name, fake in inputs.items() if not self.call.tensors[name].requires_grad]
            self._check_leaves(roots, [*leaves.values(), *marked])
            with real_tensors():
                grads.watch()
            self.origins.phase = "backward"
            with torch.autocast(self.recorder.fake_device.type, enabled=False):
                torch.autograd.backward(list(roots), list(roots.values()))
        return RunResult(checked, grads.collected(), buffers, exchanged)

    def _check_leaves(self, roots: Iterable[Tensor], leaves: Iterable[Tensor]) -> None:
        """Every trainable tensor that `roots` depend on must be one of `leaves`."""
        allowed = set(map(id, leaves))
        ports = {id(fake): port for port, fake in self.fakes_by_port.items() if id(fake) not in allowed}
        waiting: list[Any] = [root.grad_fn for root in roots if root.grad_fn]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            for child, _ in node.next_functions:
                if child is None or child in seen:
                    continue
                seen.add(child)
                waiting.append(child)
                leaf = getattr(child, "variable", None)
                port = ports.get(id(leaf))
                if port is not None:
                    message = (
                        f"the {port.kind} {port.name} requires a gradient, but only parameters get one. "
                        "Make it or its source part of the model, or detach() it. With autograd=True, the "
                        "inputs of sharded(...) get one too."
                    )
                elif leaf is not None and not isinstance(leaf, FakeTensor):
                    message = UNREGISTERED
                else:
                    continue
                raise refusal(self.origins.of_autograd_number(autograd_number(node)), message)
