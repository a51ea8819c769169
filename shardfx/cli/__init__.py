"""The `shardfx` command. Only the commands that take a model import torch."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from shardfx.compiler.cost.hardware import NAMED, Hardware
from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.spec import Spec, find_errors, parse, read_spec

_DTYPE_NAMES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_SEARCH_ALL = "mesh auto"
_MISTAKE = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # names may be in any script, and a console may not be
            stream.reconfigure(errors="backslashreplace")
    options, left = (parser := _parser()).parse_known_args(argv)
    # argparse gives up on an optional positional at the first flag.
    if left and vars(options).get("spec") is _SEARCH_ALL and not left[0].startswith("-"):
        options.spec = left.pop(0)
    if left:
        parser.error(f"unrecognized arguments: {' '.join(left)}")
    try:
        text, status = _run(options)
        print(text, end="", flush=True)
    except ShardfxError as error:
        print(error, file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _run(options: argparse.Namespace) -> tuple[str, int]:
    """Return the text to print, and the exit status."""
    if options.command == "measure":
        from shardfx.cli import commands

        return commands.measure(options.device, options.output), 0
    spec = _spec(options.spec)
    if options.command == "check":
        if options.world_size is not None:
            spec.build_mesh(options.world_size)
        return str(spec), 0
    mesh = spec.build_mesh(options.world_size)
    # Progress, and what a model prints, must not land in the JSON.
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
        print("Importing torch...")
        from shardfx.cli import commands

        return commands.run(options, spec, mesh)


def _spec(argument: str) -> Spec:
    if argument.lstrip().lower().startswith("mesh ") and not os.path.exists(argument):
        text, file = os.fsencode(argument), "<spec>"
    else:
        text, file = read_spec(argument), argument
    if errors := find_errors(text, file):
        raise ShardfxError("\n\n".join(map(str, errors)))
    return parse(text, file)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardfx", description="See what a sharding spec does to a model, with no GPU or cluster."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name != "check":
            _add_model(sub)
            sub.add_argument(
                "--per-rank", action="store_true", help="the per-rank view: --batch is one data shard's"
            )
        if name not in ("check", "verify"):
            sub.add_argument(
                "--device",
                choices=("cuda", "cpu"),
                type=str.lower,
                default="cuda",
                help="what to plan for (default: cuda)",
            )
            sub.add_argument(
                "--backend",
                choices=("eager", "inductor"),
                type=str.lower,
                default="eager",
                help="what will run the step (default: eager)",
            )
        optional: dict[str, Any] = {"nargs": "?", "default": _SEARCH_ALL} if name == "search" else {}
        sub.add_argument("spec", metavar="SPEC", help="a spec file", **optional)
        sub.add_argument(
            "--world-size", type=_positive, metavar="N", help="the ranks that a * in the mesh fills"
        )
        return sub

    command("check", "print a spec in canonical form, or its errors")
    plan = command("plan", "show each rank's memory, communication and pipeline bubble")
    plan.add_argument("--json", action="store_true", help="print JSON, with every collective")
    _add_hardware(plan)
    graph = command("graph", "draw the graph that a rank runs")
    _add_output(graph)
    graph.add_argument("--rank", type=int, default=0, metavar="R", help="the rank to draw (default: 0)")
    graph.add_argument("--after", metavar="PASS", help="draw the graph as this pass leaves it")
    graph.add_argument("--module", metavar="PATTERN", help="draw only these modules, op by op")
    timeline = command("timeline", "draw the estimated timeline of a pipeline's step")
    _add_output(timeline)
    _add_hardware(timeline)
    search = command("search", "find the fastest specs that fit, keeping whatever SPEC states")
    search.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the best spec here")
    _add_hardware(search)
    purpose = "time the devices and links of a job, for --hardware; start it with torchrun -m shardfx"
    measure = commands.add_parser("measure", help=purpose, description=f"T{purpose[1:]}.")
    measure.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the figures here, as JSON")
    measure.add_argument("--device", type=str.lower, choices=("cuda", "cpu"), help="default: as for compile")
    command("verify", "run every rank in one process, and exit 1 unless the numbers equal eager PyTorch's")
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="FILE.py:FUNCTION, which returns (model, example) or (model, example, loss); "
        "or hf:NAME_OR_FOLDER, which is built from its config without its weights",
    )
    group = parser.add_argument_group("hf: models")
    group.add_argument(
        "--batch", type=_positive, metavar="N", help="samples in the global batch, on all ranks"
    )
    group.add_argument("--seq", type=_positive, metavar="N", help="tokens in a row")
    group.add_argument(
        "--dtype",
        type=_dtype,
        metavar="{fp32,bf16,fp16}",
        help="of the parameters (default: the config's, and fp32 for verify)",
    )


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="a .dot, .svg, .png or .pdf file"
    )


def _add_hardware(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hardware, for estimates")
    group.add_argument(
        "--hardware",
        type=_hardware,
        default=Hardware(),
        metavar="NAME_OR_FILE",
        help=f"{', '.join(NAMED)}, or a file from `shardfx measure`; its figures are then the defaults",
    )
    for figure in fields(Hardware):
        group.add_argument(
            "--" + figure.name.replace("_", "-"),
            type=_positive if isinstance(figure.default, int) else float,
            default=argparse.SUPPRESS,
            metavar="N",
            help=f"{figure.metadata['help']} (default: {figure.default:g})",
        )


def _hardware(text: str) -> Hardware:
    is_file = text.lower() not in NAMED and (os.path.exists(text) or Path(text).suffix)
    try:
        return Hardware.read(text) if is_file else Hardware.named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if name not in (*_DTYPE_NAMES, *_DTYPE_NAMES.values()):
        raise argparse.ArgumentTypeError(f"{text} is not fp32, bf16 or fp16, nor torch's name for one")
    return _DTYPE_NAMES.get(name, name)


def _positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < int(text) < 2**31:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {2**31 - 1}")
