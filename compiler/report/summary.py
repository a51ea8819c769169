"""A plan's figures as text for people, and as JSON."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from shardfx.compiler.ir.dtypes import DTYPES, dtype_text
from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.ir.printing import bytes_text, counted, flops_text, numberless, seconds_text
from shardfx.compiler.report.figures import Communication, Figures, RankFigures
from shardfx.compiler.report.memory_advice import can_trade_time, memory_advice
from shardfx.compiler.report.memory_chart import chart
from shardfx.compiler.spec import Precision

_CAUSES_SHOWN = 4
_MODULES_SHOWN = 5
_COLUMNS = 100
_TRY_A_BUDGET = "Or write `memory SIZE`, and the compiler chooses what to recompute and offload."


def summary(figures: Figures) -> str:
    sections = [
        [_heading(figures), _dtypes(figures)],
        _memory(figures),
        _choices(figures),
        _over_time(figures),
        _largest_at_peak(figures),
        _time(figures),
        _unknown_costs(figures),
        *(_traffic(figures, rank) for rank in figures.ranks),
        _fallbacks(figures),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def as_json(figures: Figures) -> str:
    def of_rank(rank: RankFigures) -> dict[str, object]:
        return {
            "rank": rank.rank,
            "coordinates": figures.mesh.coordinates(rank.rank),
            "stands_for": rank.stands_for,
            **{name: value for name, value in vars(rank.memory).items() if name != "by_instruction"},
            "adamw_bytes": rank.memory.adamw_bytes,
            "host_bytes": rank.memory.host_bytes,
            "copied_bytes": rank.copied_bytes,
            "flops": rank.flops,
            "sent_bytes": _sent_bytes(rank.collectives),
            "estimate": {
                "compute_seconds": rank.compute_seconds,
                "exposed_seconds": rank.exposed_seconds,
                "bubble": rank.bubble,
            },
            "collectives": [vars(collective) for collective in rank.collectives],
        }

    data = {
        "spec": str(figures.spec),
        "mesh": dict(zip(figures.mesh.axes, figures.mesh.sizes, strict=True)),
        "world_size": figures.mesh.world_size,
        "device": figures.device,
        "backend": figures.backend,
        "reserved_bytes": figures.reserved_bytes,
        "parameter_dtypes": figures.parameter_dtypes,
        "parameter_count": figures.parameter_count,
        "estimate": {"step_seconds": figures.step_seconds, "hardware": asdict(figures.hardware)},
        "fallbacks": [*dict.fromkeys(map(str, figures.fallbacks))],
        "unknown_costs": [*dict.fromkeys(map(str, figures.unknown_costs))],
        "ranks": [of_rank(rank) for rank in figures.ranks],
    }
    return json.dumps(data, indent=2)


def _heading(figures: Figures) -> str:
    spec = figures.spec
    details = [
        f"mesh {figures.mesh}: {counted(figures.mesh.world_size, 'rank')}",
        counted(figures.parameter_count, "parameter"),
        f"fsdp stage {spec.fsdp_stage}" if spec.fsdp else "",
        f"{spec.pipeline.schedule} pipeline" if spec.pipeline else "",
        counted(spec.microbatches.count, "microbatch") if spec.microbatches.count > 1 else "",
    ]
    return ", ".join(filter(None, details))


def _dtypes(figures: Figures) -> str:
    precision = figures.spec.precision or Precision()
    uses = {
        "cast to": precision.params,
        "compute in": precision.compute,
        "gradients reduced in": precision.reduce,
    }
    details = ", ".join(f"{use} {dtype_text(DTYPES[name])}" for use, name in uses.items() if name)
    stored = " and ".join(figures.parameter_dtypes) or "no dtype"
    target = f"{figures.device} and the {figures.backend} backend"
    return f"For {target}: parameters in {stored}, {details or 'no autocast'}"


def _memory(figures: Figures) -> list[str]:
    rows = [["Memory", "parameters", "gradients", "activations", "peak", "AdamW state", "peak + AdamW"]]
    for rank in figures.ranks:
        memory = rank.memory
        sizes = [memory.parameter_bytes, memory.gradient_bytes, memory.activation_bytes, memory.peak_bytes]
        sizes += [memory.adamw_bytes, rank.total_bytes] + [memory.host_bytes] * bool(figures.spec.offload)
        rows.append([f"  {_who(rank)}", *map(bytes_text, sizes)])
    rows[0] += ["on the host"] * bool(figures.spec.offload)
    most, limit = figures.fullest.total_bytes, figures.hardware.usable_bytes
    if most <= limit:
        verdicts = [f"Fits: tensors take {most / limit:.0%} of {bytes_text(limit)} a rank."]
    else:
        problem = f"Does not fit: tensors take {bytes_text(most)}, of {bytes_text(limit)} a rank."
        first, *others = _remedies(figures)
        verdicts = [f"{problem} {first}", *others]
    if figures.budget_bytes:
        reserved, budget = bytes_text(figures.reserved_bytes), bytes_text(figures.budget_bytes)
        verdicts.append(f"With the allocator's gaps, a rank needs {reserved} of its budget of {budget}.")
    on_host, room = max(rank.memory.host_bytes for rank in figures.ranks), figures.hardware.host_gb * 1e9
    if on_host > room:
        verdicts.append(
            f"The host is too small: offloading takes {bytes_text(on_host)}, of {bytes_text(room)} a rank."
        )
    return [*table(rows), *(f"  {line}" for line in verdicts)]


def advice(figures: Figures) -> str:
    """Return what is largest at the peak, and what would shrink it, for an error."""
    return "\n".join(_largest_at_peak(figures) + _remedies(figures))


def _remedies(figures: Figures) -> list[str]:
    return [f"Try {', or '.join(memory_advice(figures))}."] + [_TRY_A_BUDGET] * can_trade_time(figures)


def _choices(figures: Figures) -> list[str]:
    statements = [f"  {statement}" for statement in (*figures.spec.recompute, *figures.spec.offload)]
    return ["To meet the budget", *statements] if figures.budget_bytes and statements else []


def _over_time(figures: Figures) -> list[str]:
    heading = f"Memory of rank {figures.fullest.rank} over forward (F) and backward (B), with AdamW's state"
    return [heading, *chart(figures.memory_over_time, figures.fullest.memory.adamw_bytes)]


def _largest_at_peak(figures: Figures) -> list[str]:
    totals = Counter[str]()
    for module, kinds in figures.memory_by_module.items():
        place = f" of {numberless(module)}" if module else ""
        totals.update({kind + place: nbytes for kind, nbytes in kinds.items()})
    lines = [f"  {bytes_text(nbytes):>9} {what}" for what, nbytes in totals.most_common(_MODULES_SHOWN)]
    return [f"Largest at the peak of rank {figures.fullest.rank}", *lines]


def _time(figures: Figures) -> list[str]:
    columns: dict[str, Callable[[RankFigures], str]] = {
        "FLOPs": lambda rank: flops_text(rank.flops),
        "sent": lambda rank: bytes_text(_sent_bytes(rank.collectives)),
        "computing*": lambda rank: seconds_text(rank.compute_seconds),
        "awaiting collectives*": lambda rank: seconds_text(rank.exposed_seconds),
    }
    if figures.spec.offload:
        columns["awaiting transfers*"] = columns.pop("awaiting collectives*")
        columns["copied"] = lambda rank: bytes_text(rank.copied_bytes)
    if figures.spec.pipeline:
        columns["pipeline bubble*"] = lambda rank: f"{rank.bubble:.1%}"
    rows = [[f"  {_who(rank)}", *(cell(rank) for cell in columns.values())] for rank in figures.ranks]
    hardware = " ".join(f"{name}={value:g}" for name, value in asdict(figures.hardware).items())
    model = (
        "* An estimate, not a measurement. An op takes launch + hypot(FLOPs / rate, bytes / bandwidth), "
        "and a collective takes hops * latency + bytes / link bandwidth, beside compute. "
        f"Hardware: {hardware}"
    )
    return [
        *table([["Work", *columns], *rows]),
        f"  Estimated step time*: {seconds_text(figures.step_seconds)}, without the optimizer.",
        *textwrap.wrap(model, _COLUMNS, initial_indent="  ", subsequent_indent="    "),
    ]


def _traffic(figures: Figures, rank: RankFigures) -> list[str]:
    coordinates = " ".join(f"{axis}={index}" for axis, index in figures.mesh.coordinates(rank.rank).items())
    if not rank.collectives:
        return [f"Rank {rank.rank} ({coordinates}) does not communicate."]
    lines = [f"Sent by rank {rank.rank} ({coordinates})"]
    sending = [collective for collective in rank.collectives if collective.kind != "recv"]
    for kind, group in _grouped(sending, lambda sent: f"{sent.kind} over {', '.join(sent.axes)}"):
        lines.append(_traffic_line(group, kind))
        causes = _grouped(group, _cause)
        if len(causes) > _CAUSES_SHOWN + 1:
            rest = [collective for _, members in causes[_CAUSES_SHOWN:] for collective in members]
            causes[_CAUSES_SHOWN:] = [(f"{len(causes) - _CAUSES_SHOWN} other causes", rest)]
        lines += [_traffic_line(members, f"  {cause}") for cause, members in causes]
    return lines


def _traffic_line(group: Sequence[Communication], text: str) -> str:
    return f"  {bytes_text(_sent_bytes(group)):>9} in {len(group):<5} {text}"


def _cause(collective: Communication) -> str:
    if not collective.params:
        return f"{collective.phase}: {short_cause(collective.cause)}"
    first, *others = collective.params
    what = "gradient of " * (collective.role == "gradient") + numberless(first)
    return f"{collective.phase}: {what}" + (f" and {len(others)} more" if others else "")


def _fallbacks(figures: Figures) -> list[str]:
    if not figures.fallbacks:
        return ["No op falls back to full tensors."]
    return [
        "Ops with no sharding rule, which fall back to full tensors (see shardfx.register_rule)",
        *_counted(figures.fallbacks),
    ]


def _unknown_costs(figures: Figures) -> list[str]:
    heading = "Ops of unknown cost, which add only their memory traffic (see torch's register_flop_formula)"
    return [heading, *_counted(figures.unknown_costs)] if figures.unknown_costs else []


def _counted(origins: Iterable[Origin]) -> list[str]:
    counts = Counter(f"{origin.phase}: {short_cause(str(origin))}" for origin in origins)
    return [f"  {count:>5} x {place}" for place, count in counts.items()]


def short_cause(cause: str) -> str:
    """A cause without its block's number and its file's folder, so that repeats read alike."""
    what, bracket, place = cause.partition(" (")
    return " ".join(map(numberless, what.split(" "))) + bracket + re.sub(f".*{re.escape(os.sep)}", "", place)


def _grouped(
    collectives: Iterable[Communication], key: Callable[[Communication], str]
) -> list[tuple[str, list[Communication]]]:
    """Groups, with the most bytes first."""
    groups: dict[str, list[Communication]] = {}
    for collective in collectives:
        groups.setdefault(key(collective), []).append(collective)
    return sorted(groups.items(), key=lambda group: -_sent_bytes(group[1]))


def _sent_bytes(collectives: Iterable[Communication]) -> int:
    return sum(collective.sent_bytes for collective in collectives)


def _who(rank: RankFigures) -> str:
    return f"rank {rank.rank}" + (f" and {rank.stands_for - 1:,} like it" if rank.stands_for > 1 else "")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
