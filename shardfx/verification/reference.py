"""What eager PyTorch computes in one process, for `verify` to compare with."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.capture.grouped_matmuls import GroupedMatmuls
from shardfx.compiler.capture.on_host import OnHost
from shardfx.compiler.capture.precision import parameter_dtype, precision
from shardfx.compiler.capture.random_ops import drawing_from
from shardfx.compiler.capture.run_model import run_model
from shardfx.compiler.capture.subclasses import copy_attributes, plain
from shardfx.compiler.capture.value_reads.layerdrop import drawing_as_traced
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.skips import Skips
from shardfx.compiler.ir.trace import WITH_LOSS, Mode
from shardfx.compiler.ops.random import site_key
from shardfx.compiler.pytrees import flatten
from shardfx.compiler.spec import Spec
from shardfx.compiler.state.effects import Snapshot
from shardfx.compiler.state.python_state import State
from shardfx.passes.sharding.plan_batch import Batch
from shardfx.runtime.model.members import buffers_of, parameters_of


def named_results(result: object, mode: Mode) -> dict[Port, Tensor]:
    """Return the tensors of `loss` or `(loss, aux)`, or of the model's output."""
    leaves: dict[str, object] = {}
    parts = zip(("loss", "aux"), result if isinstance(result, tuple) else (result,), strict=False)
    for name, value in parts if mode in WITH_LOSS else [("output", result)]:
        flatten(value, name, leaves)
    return {Port("result", name): leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}


def output_gradient(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a fixed, made-up gradient for the model's first output, in place of one from a loss."""
    values = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device="cpu").sin()
    return values.view(tuple(shape)).to(dtype)


def _backward(results: Mapping[Port, Tensor], rows: Sequence[int], piece: int) -> None:
    first = next((result for result in results.values() if result.requires_grad), None)
    if first is None:
        return
    if rows and first.shape[:1] == (rows[piece],):
        gradient = output_gradient((sum(rows), *first.shape[1:]), first.dtype).split(list(rows))[piece]
    else:
        gradient = output_gradient(first.shape, first.dtype) / max(1, len(rows))
    first.backward(gradient)


def run_eagerly(
    model: nn.Module,
    loss: Loss | None,
    call: Call,
    spec: Spec,
    batch: Batch,
    skips: Skips | None,
    values: Mapping[Port, Tensor],
) -> dict[Port, Tensor]:
    """Return the results, gradients and buffers of one step from `values`. The model is left unchanged."""
    state = Snapshot(State(model, loss, call.others))
    try:
        with torch.inference_mode(False), torch.enable_grad():
            parameters, buffers = parameters_of(model), buffers_of(model)
            for name, member in parameters.items():
                stored = values[Port("param", name)]
                substitute = nn.Parameter(
                    stored.to(parameter_dtype(spec, member.get())), member.get().requires_grad
                )
                copy_attributes(substitute, member.get())
                member.set(substitute)
            for name, member in buffers.items():
                copied = values[Port("buffer", name)].clone()
                copy_attributes(copied, member.get())
                member.set(copied)
            results = []
            pieces = _pieces(call, batch, values[Port("key", "key")])
            for number, (piece, key) in enumerate(pieces):
                with drawing_as_traced(model, skips), drawing_from(key), GroupedMatmuls(spec), OnHost():
                    with precision(spec, torch.device("cpu")):
                        result, scalar = run_model(model, loss, piece)
                    named = named_results(result, call.mode)
                    if scalar is None:
                        _backward(named, batch.pieces, number)
                    else:
                        (scalar / len(pieces)).backward()
                results.append({port: tensor.detach() for port, tensor in named.items()})
        outputs = {port: _join([result[port] for result in results], batch.pieces) for port in results[0]}
        grads = {name: member.get().grad for name, member in parameters.items()}
        outputs |= {
            Port("grad", name): grad.to(values[Port("param", name)].dtype)
            for name, grad in grads.items()
            if grad is not None
        }
        for name, member in buffers.items():
            # One that changed its shape is a cache, which a compiled call does not store.
            new, old = member.get(), values[Port("buffer", name)]
            outputs[Port("buffer", name)] = plain(new) if new is not None and new.shape == old.shape else old
        return outputs
    finally:
        state.restore()


def _pieces(call: Call, batch: Batch, key: Tensor) -> list[tuple[Call, Tensor]]:
    """Return each microbatch's call and random key under `exact=false`, and otherwise `call` itself."""
    if batch.exact:
        return [(call, key)]
    parts = {name: call.tensors[name].split(list(batch.pieces)) for name in batch.batched}
    return [
        (call.with_tensors({name: tensors[index] for name, tensors in parts.items()}), site_key(key, index))
        for index in range(len(batch.pieces))
    ]


def _join(results: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
    if not rows:
        return results[0]
    if [result.shape[:1] for result in results] == [(count,) for count in rows]:
        return torch.cat(list(results))
    total = sum(results[1:], results[0])
    return total / len(rows) if total.is_floating_point() or total.is_complex() else total
