"""What becomes of one model under the sweep's specs."""

from __future__ import annotations

import copy
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.utils import _pytree as pytree

import shardfx
from shardfx.compiler.cost import op_cost

ROWS = 4
_DP = "input ** (dp, ...)"
_PIPELINE = "pipeline pp\nmicrobatches 2"
_EXPERTS = "param **.experts.{gate_up,up,down}_proj* (ep, ...)"
_EXPERTS_TP = "param **.experts.{gate_up,up}_proj (ep, tp, _)\nparam **.experts.down_proj (ep, _, tp)"
SPECS = {
    "apart": {
        "dp": f"mesh dp=2\n{_DP}",
        "fsdp": f"mesh dp=2\n{_DP}\nfsdp dp",
        "pipeline": f"mesh pp=2\n{_PIPELINE}",
    },
    "together": {"fsdp in a pipeline": f"mesh pp=2 dp=2\n{_DP}\nfsdp dp stage=3\n{_PIPELINE}"},
    "tensor": {"tensor tp": "mesh tp=2\ntensor tp"},
    "experts": {
        "ep and fsdp": f"mesh dp=2 ep=2\ninput ** ((dp, ep), ...)\n{_EXPERTS}\nfsdp (dp, ep)\n"
        "experts method=all_to_all",
        "ep and tp": f"mesh ep=2 tp=2\ninput ** (ep, ...)\n{_EXPERTS_TP}\ntensor tp\nexperts method=gather",
    },
}
# All ranks together may do this much more than one process, since what depends on weights alone is repeated,
# and under tensor parallelism whatever has no pair of weights to split.
_MOST_FLOPS, _MOST_FLOPS_UNDER_TP = 1.2, 1.4

Status = Literal[
    "passed",
    "float64 only",
    "one microbatch",
    "not split",
    "refused",
    "wrong",
    "crashed",
    "not built",
    "no experts",
]


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    example: dict[str, Any]
    loss: Callable[..., torch.Tensor] = lambda model, **inputs: model(**inputs).loss
    other: dict[str, Any] | None = None  # the second rank's batch, if that is not some of the example's rows


Builder = Callable[[], Subject]


def judge(build: Builder, specs: dict[str, str]) -> tuple[Status, str]:
    """Return the most serious status, and why. "not built" is plain PyTorch's failure, and not ours."""
    try:
        subject = built(build)
    except Exception as error:
        return "not built", place_of(error)
    if any(_EXPERTS in spec for spec in specs.values()) and not _experts(subject.model):
        return "no experts", ""
    caveats: dict[Status, list[str]] = {"float64 only": [], "not split": [], "one microbatch": []}
    for name, spec in specs.items():
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                report, refusal = _verify(subject, spec)
                # Rounding can put a ReLU's input on the other side of 0, which is far rarer in float64.
                # That changes gradients but not the loss, so a wrong loss gets no second try.
                if not report.ok and "\n  the loss:" not in report.text:
                    in_float64, _ = _verify(_in_float64(subject), spec)
                    if in_float64.ok:
                        caveats["float64 only"].append(f"{name}: {report}")
                        report = in_float64
        except shardfx.CompileError as error:
            return "refused", f"{name}: {error}"
        except Exception as error:
            return "crashed", f"{name}: {place_of(error)}"
        if not report.ok:
            return "wrong", f"{name}: {report}"
        caveats["one microbatch"] += [f"{name}: {refusal}"] if refusal else []
        caveats["not split"] += [
            str(warning.message) for warning in caught if issubclass(warning.category, shardfx.ShardfxWarning)
        ]
        caveats["not split"] += [f"{name}: {fault}" for fault in _unsplit(report.plan, subject.model)]
    reasons = dict.fromkeys(reason for listed in caveats.values() for reason in listed)
    return next((status for status, listed in caveats.items() if listed), "passed"), "\n".join(reasons)


def built(build: Builder) -> Subject:
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        subject = build()
        subject.model.float().train()
        with torch.no_grad():
            # Many layers start at zero, which would make the gradients before them zero too.
            for parameter in subject.model.parameters():
                if parameter.is_floating_point() and not parameter.any():
                    parameter.normal_(std=0.02)
            if not (loss := subject.loss(subject.model, **subject.example)).isfinite():
                raise ValueError(f"the loss is {loss}")
    return subject


def _in_float64(subject: Subject) -> Subject:
    example = pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.double() if tensor.is_floating_point() else tensor,
        subject.example,
    )
    return Subject(copy.deepcopy(subject.model).double(), example, subject.loss)


def _verify(subject: Subject, spec: str) -> tuple[Any, str]:
    """Return the report and, if the spec's microbatches had to be left out, the error that refused them."""
    try:
        return shardfx.verify(subject.model, spec, example=subject.example, loss=subject.loss), ""
    except shardfx.CompileError as error:
        # No tool can cut the batch of a model that mixes its rows, as BatchNorm does. It still has stages.
        if "exact=false" not in str(error) or "microbatches" not in spec:
            raise
        return _verify(subject, spec.partition("\nmicrobatches")[0])[0], str(error)


def _experts(model: nn.Module) -> set[str]:
    """A weight of each of transformers' shared blocks of experts."""
    return {f"{name}.down_proj" for name, module in model.named_modules() if hasattr(module, "has_gate")}


def _unsplit(plan: shardfx.Plan, model: nn.Module) -> Iterator[str]:
    """Equal numbers alone would not show that every rank computes everything."""
    request = plan._partition.request
    whole = sum(map(op_cost.flops, request.trace.graph.nodes))
    # The first and the last rank stand for the others of their stages.
    ends = [plan.flops(0), plan.flops(request.mesh.world_size - 1)]
    most = _MOST_FLOPS_UNDER_TP if "tp" in request.mesh.axes else _MOST_FLOPS
    if (repeats := sum(ends) / 2 * request.mesh.world_size / whole) > most:
        yield f"the ranks do {repeats:.2f} times the FLOPs of one process"
    if not all(ends):
        yield "a rank has no FLOPs"
    travelling = (
        name for collective in plan.collectives() if "ep" in collective.axes for name in collective.params
    )
    if moved := _experts(model).intersection(travelling):
        yield f"{min(moved)} travels along ep"


def place_of(error: Exception) -> str:
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-2:]
    places = "".join(
        f"\n  {frame.filename.rpartition('-packages/')[2]}:{frame.lineno}: {frame.line}" for frame in frames
    )
    return f"{type(error).__name__}: {str(error).strip()[:400]}{places}"
