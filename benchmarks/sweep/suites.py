"""The sweep's models, by library and kind."""

from __future__ import annotations

import importlib
import importlib.util
import sys

from benchmarks.sweep.judge import Builder

_LIBRARIES = {
    "language": "transformers",
    "vision": "transformers",
    "audio": "transformers",
    "diffusion": "diffusers",
    "torchvision": "torchvision",
    "multimodal": "transformers",
    "detection": "torchvision",
    "graphs": "torch_geometric",
}
SUITES = tuple(_LIBRARIES)
PER_RANK_SUITES = SUITES[-3:]  # whose batches cannot be split by rows


def builders(suite: str) -> dict[str, Builder]:
    library = _LIBRARIES[suite]
    if importlib.util.find_spec(library) is None:
        print(f"The suite {suite} is left out. It needs: pip install {library}", file=sys.stderr)
        return {}
    by_name = getattr(importlib.import_module(f"benchmarks.sweep.{library}_models"), suite)()
    return {f"{suite}/{name}": build for name, build in by_name.items()}
