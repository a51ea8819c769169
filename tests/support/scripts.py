"""Runs the examples as scripts: inside a pooled rank, or as commands in processes of their own."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import shardfx

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run_example(name, *arguments):
    """What the script prints on this rank. It must give no warning, such as for an op without a rule."""
    output = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output),
        warnings.catch_warnings(action="error", category=shardfx.ShardfxWarning),
    ):
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def run_command(*command, cwd=None, expect=0, timeout=240, **environment):
    """What a command prints. If it overruns, it gets the signal on which torchrun ends its ranks."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()
    assert process.returncode == expect, output
    return output


def losses(output):
    return [float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.MULTILINE)]
