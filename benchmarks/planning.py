"""How long planning Llama-3-8B for 512 ranks takes, and how that grows with ranks and with layers.

Each case is a whole `shardfx plan` command in a fresh process, imports included.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_3_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
SEQ = 8192
MICROBATCHES = 8
SPEC = f"""\
mesh pp=4 dp=* tp=8
input ** (dp, ...)
param **.{{embed_tokens,lm_head}}.weight (tp, _)
param **.{{q,k,v,gate,up}}_proj.weight (tp, _)
param **.{{o,down}}_proj.weight (_, tp)
fsdp dp
microbatches {MICROBATCHES}
pipeline pp
"""


def measure(layers: int, dp: int) -> tuple[float, float, int]:
    """Seconds on the clock, seconds of CPU, and the peak of resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_8B | {"num_hidden_layers": layers}))
        spec = Path(folder, "llama.shard")
        spec.write_text(SPEC)
        command = [sys.executable, "-m", "shardfx", "plan", f"hf:{folder}", str(spec)]
        command += [f"--batch={dp * MICROBATCHES}", f"--seq={SEQ}", f"--world-size={32 * dp}"]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            complaints = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"planning failed:\n{complaints}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes


def main() -> None:
    print(f"Planning Llama-3-8B: sequence {SEQ}, mesh pp=4 dp=* tp=8, fsdp, {MICROBATCHES} microbatches")
    print("layers   ranks  seconds  CPU seconds  CPU over the first  peak GB")
    first = None
    for layers, dp in ((32, 16), (32, 512), (128, 16)):
        seconds, cpu_seconds, peak_bytes = measure(layers, dp)
        first = first or cpu_seconds
        times = f"{seconds:9.1f}{cpu_seconds:13.1f}{cpu_seconds / first:20.2f}"
        print(f"{layers:6}{32 * dp:8}{times}{peak_bytes / 1e9:9.2f}", flush=True)


if __name__ == "__main__":
    main()
