"""What carries over to GPUs, measured on the null devices of tests/cuda: shardfx beside compiled FSDP2.

Each side runs twice in fresh processes, and the second run, whose Inductor caches are warm, is reported.
"""

from __future__ import annotations

import json
import subprocess

SIDES = ("shardfx", "peer")


def measure(python: str, layers: int) -> None:
    for title, tp in (("fsdp 8", 1), ("fsdp 8 x tp 8", 8)):
        ours, peer = ([_run(python, side, layers, tp) for _ in range(2)][-1] for side in SIDES)
        print(f"\n{f'Null devices, {layers} layers, {title}':<44}{'shardfx':>10}{'peer':>10}{'ratio':>8}")
        for name, figure in ours.items():
            beside = f"{peer[name]:>10.6g}{figure / peer[name]:>8.2f}" if name in peer else ""
            print(f"  {name:<42}{figure:>10.6g}{beside}", flush=True)


def _run(python: str, side: str, layers: int, tp: int) -> dict[str, float]:
    command = [python, "-m", "benchmarks.null_step", side, str(layers), str(tp)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
