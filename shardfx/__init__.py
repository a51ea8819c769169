"""A JAX-style sharding compiler for PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardfx.compiler.errors import CompileError, RunError, ShardfxError, ShardfxWarning, SpecError

if TYPE_CHECKING:
    from shardfx.checkpoints import (
        BackgroundSave,
        empty_weights,
        has_checkpoint,
        load,
        load_safetensors,
        save,
        save_safetensors,
    )
    from shardfx.compiler.capture import constrain
    from shardfx.compiler.cost.hardware import Hardware
    from shardfx.compiler.rules import register_rule
    from shardfx.compiler.spec import Spec, parse
    from shardfx.compiling import compile
    from shardfx.model import ShardedModel
    from shardfx.planning import plan
    from shardfx.plans import Plan
    from shardfx.runtime.optimizer.distributed import distribute_optimizer
    from shardfx.searching import search
    from shardfx.searching.machines import measure_hardware
    from shardfx.verification import verify

__version__ = "0.2.0"

__all__ = [
    "BackgroundSave",
    "CompileError",
    "Hardware",
    "Plan",
    "RunError",
    "ShardedModel",
    "ShardfxError",
    "ShardfxWarning",
    "Spec",
    "SpecError",
    "compile",
    "constrain",
    "distribute_optimizer",
    "empty_weights",
    "has_checkpoint",
    "load",
    "load_safetensors",
    "measure_hardware",
    "parse",
    "plan",
    "register_rule",
    "save",
    "save_safetensors",
    "search",
    "verify",
]

# Imported on first use, because importing torch takes seconds and checking a spec does not need it.
_HOMES = {
    "BackgroundSave": "shardfx.checkpoints",
    "Hardware": "shardfx.compiler.cost.hardware",
    "Plan": "shardfx.plans",
    "ShardedModel": "shardfx.model",
    "Spec": "shardfx.compiler.spec",
    "compile": "shardfx.compiling",
    "constrain": "shardfx.compiler.capture",
    "distribute_optimizer": "shardfx.runtime.optimizer.distributed",
    "empty_weights": "shardfx.checkpoints",
    "has_checkpoint": "shardfx.checkpoints",
    "load": "shardfx.checkpoints",
    "load_safetensors": "shardfx.checkpoints",
    "measure_hardware": "shardfx.searching.machines",
    "parse": "shardfx.compiler.spec",
    "plan": "shardfx.planning",
    "register_rule": "shardfx.compiler.rules",
    "save": "shardfx.checkpoints",
    "save_safetensors": "shardfx.checkpoints",
    "search": "shardfx.searching",
    "verify": "shardfx.verification",
}

if not TYPE_CHECKING:  # so that type checkers still flag a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardfx' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
