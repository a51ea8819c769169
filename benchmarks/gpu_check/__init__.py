"""`make gpu-check`: compares shardfx with plain PyTorch on real GPUs, and writes a report.

To add a check, write a function that takes a `Run` and calls `run.expect` or `run.expect_close`, and yield it
from the `checks` function of a module that `suite.py` lists. The tests then run it on the CPU and on null
devices. Import only torch and shardfx, because a GPU machine may have nothing else.
"""
