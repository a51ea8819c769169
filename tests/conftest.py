import gc
import logging
import os
import sys

# Before torch is imported, here or in a rank: several ranks share each core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SHARDFX_VERIFY", "1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Graphs are many small objects. Walking them, and all of torch's, would take a fifth of the tests' time.
gc.set_threshold(200_000)

import pytest  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("weekly_except")) and item.callspec.id not in mark.args:
            item.add_marker("weekly")


@pytest.fixture(scope="session", autouse=True)
def _rank_pool():
    yield
    from tests.support import ranks

    ranks.close()


@pytest.fixture(autouse=True)
def _no_group_left_behind():
    """A test that runs one rank in this process makes a default group, which later tests must not find."""
    yield
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        dist.destroy_process_group()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """Once this logger has a handler, as pytest gives it, torch records the stack at every guard."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)
