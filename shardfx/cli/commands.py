"""The commands that need torch."""

from __future__ import annotations

import argparse
import contextlib
import os
from dataclasses import fields, replace
from pathlib import Path

import torch

import shardfx
from shardfx.cli import load_model
from shardfx.cli.search_table import table
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.quantized import take_apart
from shardfx.compiler.report.draw.dot import check_picture_path, write_picture
from shardfx.compiler.spec import Spec, parse_pattern
from shardfx.frontend import Options, split_example
from shardfx.passes.request import Backend
from shardfx.plans import check_pass, check_rank
from shardfx.searching import Search, budget
from shardfx.searching.traced_model import TracedModel


def run(options: argparse.Namespace, spec: Spec, mesh: Mesh) -> tuple[str, int]:
    """Return the text to print, and the exit status."""
    # Options are checked first, because the rest can take a minute.
    try:
        figures = {
            field.name: vars(options)[field.name] for field in fields(Hardware) if field.name in options
        }
        hardware = replace(vars(options).get("hardware", Hardware()), **figures)
        if options.command == "graph":
            _check_graph_options(options, mesh)
    except ValueError as error:
        raise ShardfxError(str(error)) from None
    if options.command == "search":
        _check_writable(options.output)
    elif "output" in options:
        check_picture_path(options.output)

    print("Building the model...")
    verifying = options.command == "verify"
    loaded = load_model.load(options.model, options.batch, options.seq, options.dtype, with_values=verifying)
    if verifying:
        print(f"Running the ranks of mesh {mesh}, and eager PyTorch...")
        try:
            report = shardfx.verify(
                loaded.model,
                spec,
                example=loaded.example,
                loss=loaded.loss,
                world_size=mesh.world_size,
                per_rank=options.per_rank,
            )
        except (MemoryError, RuntimeError) as error:  # torch's allocator raises the second
            if options.batch is None:
                raise
            raise ShardfxError(
                f"verify failed: {error}\nIf memory ran out, pass a smaller --batch or --seq."
            ) from error
        return f"{report}\n", 0 if report.ok else 1

    print("Tracing and partitioning...")
    if options.command == "search" or spec.mesh.auto:
        chosen = Options(
            loaded.loss,
            torch.device(options.device),
            hardware,
            Backend.named(options.backend),
            per_rank=options.per_rank,
        )
        take_apart(loaded.model, contextlib.ExitStack())
        traced = TracedModel(loaded.model, spec, split_example(loaded.example), chosen)
        search = Search(traced, mesh.world_size, lambda step: print(f"{step}..."))
        spec = search.best()[0].spec
        if options.command == "search":
            if options.output:
                options.output.write_text(str(spec), "utf-8")
            return table(search.planned, budget.within(traced.spec.memory, hardware, options.device)), 0
    plan = shardfx.plan(
        loaded.model,
        spec,
        example=loaded.example,
        loss=loaded.loss,
        world_size=mesh.world_size,
        device=options.device,
        per_rank=options.per_rank,
        backend=options.backend,
        hardware=hardware if figures or "hardware" in options else None,
    )
    print("Building the ranks' programs...")
    if options.command == "plan":
        return f"{plan.to_json(hardware) if options.json else plan.summary(hardware)}\n", 0
    if options.command == "graph":
        source = plan.to_dot(options.rank, after=options.after, module=options.module)
    else:
        source = plan.timeline(hardware)
    print("Drawing...")
    write_picture(source, options.output)
    return f"Wrote {options.output}\n", 0


def measure(device: str | None, output: Path | None) -> str:
    """Measure the hardware, and return the text that this rank prints."""
    is_first = os.environ.get("RANK", "0") == "0"
    _check_writable(output if is_first else None)
    text = f"{shardfx.measure_hardware(device).to_json()}\n"
    if output and is_first:
        output.write_text(text, "utf-8")
    return text if is_first else ""


def _check_graph_options(options: argparse.Namespace, mesh: Mesh) -> None:
    check_rank(options.rank, mesh)
    if options.after is not None:
        check_pass(options.after)
    if options.module is not None:
        parse_pattern(options.module)


def _check_writable(path: Path | None) -> None:
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ShardfxError(f"cannot write {path}. Name a file in a folder that exists and can be written.")
