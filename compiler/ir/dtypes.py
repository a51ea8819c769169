"""The names of dtypes, in specs and in messages."""

from __future__ import annotations

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
