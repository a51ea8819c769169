"""Carry out a spec's `pad` statements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from shardfx.compiler.capture import Call
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.spec import Pad
from shardfx.shapes.guards import Dim


class Padding:
    def __init__(self, statements: Sequence[Pad], must_match: bool = True) -> None:
        self._statements = statements
        self._matched: dict[tuple[tuple[str, int, torch.dtype], ...], dict[Dim, Pad]] = {}
        self._checked = not must_match

    def of(self, call: Call) -> Mapping[Dim, Pad]:
        """Return the dims that may be padded, each with the last statement that names it."""
        if not self._statements:
            return {}
        key = tuple((name, tensor.dim(), tensor.dtype) for name, tensor in call.tensors.items())
        if key not in self._matched:
            # A later call may leave a named input out, and a plain forward may name its inputs otherwise.
            required = not self._checked and call.mode != "forward"
            self._matched[key] = {
                dim: statement for statement in self._statements for dim in _dims(statement, call, required)
            }
            for dim, statement in self._matched[key].items():
                _check_value(statement, dim.input, call.tensors[dim.input].dtype)
            self._checked |= required
        return self._matched[key]

    def apply(self, call: Call, longest: Mapping[Dim, int] | None = None) -> Call:
        """Pad the inputs to the `longest` among the ranks, and then up to the statements' multiples."""
        padded: dict[str, torch.Tensor] = {}
        for dim, statement in self.of(call).items():
            tensor = padded.get(dim.input, call.tensors[dim.input])
            shape = list(tensor.shape)
            wanted = longest[dim] if longest else shape[dim.number]
            shape[dim.number] = wanted + -wanted % statement.multiple - shape[dim.number]
            if shape[dim.number]:
                margin = tensor.new_full(shape, statement.value)
                parts = (margin, tensor) if statement.side == "left" else (tensor, margin)
                padded[dim.input] = torch.cat(parts, dim.number)
        return call.with_tensors(padded) if padded else call


def _dims(statement: Pad, call: Call, required: bool) -> list[Dim]:
    pattern, dims = statement.pattern, []
    counts = {name: tensor.dim() for name, tensor in call.tensors.items()}
    for name in filter(pattern.matches, counts):
        if -counts[name] <= statement.dim < counts[name]:
            dims.append(Dim(name, statement.dim % counts[name]))
        elif pattern.matches_literally(name):  # wildcards pass over what lacks the dim
            raise pattern.span.error(
                f"{name} has no dim {statement.dim}: its shape is {list(call.tensors[name].shape)}",
                "Name the dim to pad with dim=N, or remove the statement.",
            )
    if required and not dims:
        fitting = [name for name, count in counts.items() if -count <= statement.dim < count]
        raise pattern.span.error(
            "no input matches this pattern",
            f"Of this call's inputs, {', '.join(fitting) or 'none'} can be padded in dim {statement.dim}. "
            "Remove the statement if its input is not passed.",
        )
    return dims


def _check_value(statement: Pad, name: str, dtype: torch.dtype) -> None:
    value = statement.value
    if dtype.is_floating_point or dtype.is_complex:
        fits = math.isinf(value) or abs(value) <= torch.finfo(dtype).max
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = low <= value <= high and value == int(value)
    if not fits:
        raise statement.span.error(
            f"{name} is {dtype_text(dtype)}, which cannot hold {value}",
            f"Pad it with another value, in a later statement: pad {name} 0",
        )


def suggested_statements(dims: Iterable[Dim]) -> list[str]:
    """Return `pad` statements for these dims, with the values that transformers' collators use."""
    return [
        f"pad {name} {-100 if 'label' in name or 'target' in name else 0}" + f" dim={number}" * (number != 1)
        for name, number in dims
    ]
