"""Run one call of a model on stand-ins for its tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardfx.compiler.capture.call import Call, Loss
from shardfx.compiler.capture.constraints import ACTIVE, Constraints
from shardfx.compiler.capture.functions import Replacements
from shardfx.compiler.capture.origins import Origins
from shardfx.compiler.capture.recorder import UNREGISTERED, Recorder
from shardfx.compiler.capture.refusals import refusal
from shardfx.compiler.errors import CompileError
from shardfx.compiler.graph import Port, TensorType
from shardfx.compiler.mesh import Mesh
from shardfx.compiler.ops.draws import drawing_from
from shardfx.compiler.spec import Spec
from shardfx.compiler.torch_private import (
    FakeTensor,
    announcing_compilation,
    autograd_number,
    has_hooks,
    own_buffers,
    own_parameters,
    replaying_views,
    storage_id,
)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
KEY = Port("key", "key")
_READ_ONLY = {
    "param": "this changes the parameter {name} in place. Change parameters between steps, under no_grad.",
    "input": "this changes the input {name} in place, which the caller would not see. Use {name}.clone().",
}


def precision(spec: Spec, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The autocast context that the spec asks for."""
    if spec.precision is None:
        return contextlib.nullcontext()
    dtype = _DTYPES.get(spec.precision.compute)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def run_model(model: nn.Module, loss: Loss | None, call: Call) -> tuple[Any, Tensor | None]:
    """What the call returns to the user, and the loss within that."""
    args, kwargs = call.arguments()
    if call.mode == "forward":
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


@dataclass(frozen=True)
class Outcome:
    result: Any
    grads: dict[str, Tensor]


class Step:
    """Traces calls of a model into one recorder. It leaves stand-ins in the model, for `State` to undo."""

    def __init__(
        self, model: nn.Module, call: Call, loss: Loss | None, spec: Spec, mesh: Mesh, device: torch.device
    ) -> None:
        self.model, self.call, self.loss, self.spec = model, call, loss, spec
        self.origins = Origins(model)
        self.constraints = Constraints(model, spec, mesh)
        self.recorder = Recorder(
            lambda op, operands: self.origins.here(op, any(x.requires_grad for x in operands)), device
        )
        self.originals = {Port("param", name): p for name, p in model.named_parameters()}
        self._refuse_hooks(self.originals)
        self.originals |= {Port("buffer", name): b for name, b in model.named_buffers()}  # type: ignore[misc]
        ports = {id(tensor): port for port, tensor in self.originals.items()}
        # Every place where a module holds one of them.
        self.slots = [
            (table, key, ports[id(tensor)])
            for module in model.modules()
            for table in (own_parameters(module), own_buffers(module))
            for key, tensor in table.items()
            if tensor is not None
        ]
        self.stand_ins: dict[Port, Tensor] = {}
        for module in model.modules():
            if spec.outputs:
                module.register_forward_hook(self.constraints.on_output)
            if module is not model:
                module.register_forward_pre_hook(self.origins.enter, prepend=True)
                module.register_forward_hook(self.origins.leave, always_call=True)

    def _refuse_hooks(self, tensors: Mapping[Port, Tensor]) -> None:
        for port, tensor in tensors.items():
            if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
                raise CompileError(f"{port.name} has no shape yet. Call the model once before compiling it.")
            if port.kind == "param" and self.call.mode == "train" and has_hooks(tensor):
                raise CompileError(
                    f"the parameter {port.name} has a tensor hook, which would not run. "
                    "Remove it, and change .grad after forward_backward."
                )

    def swap_in(self) -> None:
        """Give the model new stand-ins, as for a new call."""
        recorder, previous = self.recorder, self.stand_ins
        self.stand_ins = {}
        inputs = {Port("input", name): tensor for name, tensor in sorted(self.call.tensors.items())}
        for port, real in (self.originals | inputs).items():
            stride = real.stride() if port.kind == "param" else None
            kind = TensorType(tuple(real.shape), real.dtype, stride)
            fake = recorder.placeholder(kind, port, None if port.kind == "input" else real)
            if port.kind == "param":
                fake._is_param = True  # type: ignore[attr-defined]  # makes it an instance of nn.Parameter
                vars(fake).update({k: v for k, v in vars(real).items() if not k.startswith("_")})
            if port.kind in _READ_ONLY:
                recorder.read_only[storage_id(fake)] = _READ_ONLY[port.kind].format(name=port.name)
            self.stand_ins[port] = fake.requires_grad_(real.requires_grad)
        self.stand_ins[KEY] = recorder.placeholder(TensorType((), torch.int64), KEY)
        for table, key, port in self.slots:
            if not previous or self._fits(table.get(key), port):
                table[key] = self.stand_ins[port]

    def _fits(self, value: Any, port: Port) -> bool:
        """Whether `value` can be the next value of `port`. Otherwise it is Python state, like a cache."""
        old = self.stand_ins[port]
        return isinstance(value, Tensor) and (value.shape, value.dtype) == (old.shape, old.dtype)

    def changed_buffers(self) -> dict[str, Tensor]:
        written = {storage for storage, _ in self.recorder.writes}
        found = {}
        for table, key, port in self.slots:
            value, old = table.get(key), self.stand_ins[port]
            if port.kind == "buffer" and self._fits(value, port):
                assert value is not None
                if value is not old or storage_id(old) in written:
                    found[port.name] = value
        return found

    def _assign_data(self, tensor: Tensor, value: Tensor) -> None:
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            raise CompileError("this assigns another shape or dtype to .data. Assign a new tensor instead.")
        tensor.data.copy_(value.detach())

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        token = ACTIVE.set(self.constraints)
        try:
            with (
                announcing_compilation(),
                torch.set_grad_enabled(self.call.mode == "train"),
                torch.autograd.set_multithreading_enabled(False),
                replaying_views(),
                # Their ops for batch norm and RNNs hide what the rules need to see.
                _disabled(torch.backends.cudnn),
                _disabled(torch.backends.mkldnn),
                self.recorder.fakes,
                self.recorder,
                drawing_from(self.stand_ins[KEY]),
                Replacements(self.recorder.device, self._assign_data),
            ):
                yield
        finally:
            ACTIVE.reset(token)
            torch.clear_autocast_cache()

    def run(self, backward: bool) -> Outcome:
        inputs = {port.name: fake for port, fake in self.stand_ins.items() if port.kind == "input"}
        self.origins.phase = "forward"
        with self._tracing():
            with precision(self.spec, self.recorder.fake_device):
                result, loss = run_model(self.model, self.loss, self.call.with_tensors(inputs))
            self._refuse_hooks(self.stand_ins)
            if not backward or loss is None:
                return Outcome(result, {})
            self._check_leaves(loss)
            self.origins.phase = "backward"
            with torch.autocast(self.recorder.fake_device.type, enabled=False):
                return Outcome(result, self._backward(loss))

    def _check_leaves(self, loss: Tensor) -> None:
        """Every trainable tensor that the loss depends on must be a parameter."""
        if not loss.requires_grad:
            raise CompileError("the loss depends on no trainable parameter. Unfreeze one, or call evaluate.")
        ports = {id(fake): port for port, fake in self.stand_ins.items()}
        waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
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
                if port is not None and port.kind != "param":
                    message = (
                        f"the {port.kind} {port.name} requires a gradient, but only parameters get one. "
                        "Make it or its source part of the model, or detach() it."
                    )
                elif leaf is not None and not isinstance(leaf, FakeTensor):
                    message = UNREGISTERED
                else:
                    continue
                raise refusal(self.origins.of_autograd_number(autograd_number(node)), message)

    def _backward(self, loss: Tensor) -> dict[str, Tensor]:
        """Through `backward` and not `grad`, which reentrant checkpointing refuses."""
        grads: dict[str, Tensor] = {}

        def collector(name: str) -> Any:
            def collect(arrived: tuple[Tensor | None]) -> tuple[None]:
                if (grad := arrived[0]) is not None:
                    grads[name] = grads[name] + grad if name in grads else grad
                return (None,)

            return collect

        names = [
            port.name for port, fake in self.stand_ins.items() if port.kind == "param" and fake.requires_grad
        ]
        # Autograd holds these weakly.
        edges = [
            torch.autograd.graph.get_gradient_edge(self.stand_ins[Port("param", name)]) for name in names
        ]
        for name, edge in zip(names, edges, strict=True):
            edge.node.register_prehook(collector(name))
        torch.autograd.backward(loss)
        return {name: grads[name] for name in names if name in grads}


@contextlib.contextmanager
def _disabled(backend: Any) -> Iterator[None]:
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before
