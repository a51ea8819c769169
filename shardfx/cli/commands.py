"""What the command line's `plan`, `graph`, `timeline` and `verify` do."""

from __future__ import annotations

import argparse
from dataclasses import fields

import shardfx
from shardfx.cli import load_model
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.report.draw.dot import check_picture_path, write_picture
from shardfx.compiler.spec import Spec, parse_pattern
from shardfx.planning import check_pass, check_rank


def run(options: argparse.Namespace, spec: Spec, mesh: Mesh) -> tuple[str, int]:
    """What to print, and the exit status."""
    # Options are checked first, because the rest can take a minute.
    try:
        hardware = Hardware(
            **{it.name: vars(options)[it.name] for it in fields(Hardware) if it.name in options}
        )
        if options.command == "graph":
            _check_graph_options(options, mesh)
    except ValueError as error:
        raise ShardfxError(str(error)) from None
    if "output" in options:
        check_picture_path(options.output)

    print("Building the model...")
    verifying = options.command == "verify"
    it = load_model.load(options.model, options.batch, options.seq, options.dtype, with_values=verifying)
    if verifying:
        print(f"Running the ranks of mesh {mesh}, and eager PyTorch...")
        report = shardfx.verify(it.model, spec, example=it.example, loss=it.loss, world_size=mesh.world_size)
        return f"{report}\n", 0 if report.ok else 1

    print("Tracing and partitioning...")
    plan = shardfx.plan(
        it.model, spec, example=it.example, loss=it.loss, world_size=mesh.world_size, device=options.device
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


def _check_graph_options(options: argparse.Namespace, mesh: Mesh) -> None:
    check_rank(options.rank, mesh)
    if options.after is not None:
        check_pass(options.after)
    if options.module is not None:
        parse_pattern(options.module)
