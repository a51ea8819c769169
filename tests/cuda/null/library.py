"""Builds the stand-in, and loads it into this process. Import this before torch.

The dynamic linker gives a symbol to the first library that has it, so torch's CUDA build then calls the
stand-in in place of CUDA, cuBLAS, cuDNN and NCCL.
"""

import ctypes
import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_PACKAGES = Path(sysconfig.get_path("purelib"))
_HEADERS = [_PACKAGES / "nvidia" / name / "include" for name in ("cu13", "nccl", "cudnn")]
# For the `crt` folder, which CUDA's own wheels lack.
_HEADERS.append(_PACKAGES / "triton/backends/nvidia/include")
# The driver's name, by which torch and Triton open it.
_NAME = "libcuda.so.1"


def _other_functions():
    """C source in which all that torch or Triton may call does nothing and succeeds, unless it is defined."""
    users = [_PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *users], text=True)
    names = re.findall(r" U ((?:__cuda|cuda[A-Z]|cublas|cudnn|nccl)\w*)", imported)
    names += re.findall(r"\bcu[A-Z]\w+", (_HEADERS[0] / "cuda.h").read_text())
    return "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(set(names)))


def _built():
    sources = sorted(_HERE.glob("*.cpp"))
    recipe = [path.read_text() for path in (*sources, _HERE / "log.h", Path(__file__))]
    digest = hashlib.sha256("".join([importlib.metadata.version("torch"), *recipe]).encode()).hexdigest()
    folder = Path(sys.prefix) / "null-devices" / digest[:16]
    if not (folder / _NAME).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", "-o", f"{scratch}/{_NAME}"]
            command += [*(f"-I{path}" for path in _HEADERS), *sources, "-x", "c", "-"]
            subprocess.run(command, input=_other_functions(), text=True, check=True)
            os.replace(f"{scratch}/{_NAME}", folder / _NAME)
    return folder / _NAME


assert "torch" not in sys.modules, "torch has been linked to the real libraries already"
_path = _built()
LIBRARY = ctypes.CDLL(str(_path), mode=ctypes.RTLD_GLOBAL)
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3,4,5,6,7"
os.environ |= {"TRITON_LIBCUDA_PATH": str(_path.parent), "TORCH_NCCL_ENABLE_MONITORING": "0"}
# What is tuned on these devices must not reach the caches of real ones.
os.environ |= {
    "TORCHINDUCTOR_CACHE_DIR": str(_path.parent / "inductor"),
    "TRITON_CACHE_DIR": str(_path.parent / "triton"),
    "PYTORCH_KERNEL_CACHE_PATH": str(_path.parent),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
