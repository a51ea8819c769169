import os

# Before torch is imported, here or in a rank: several ranks share each core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest


@pytest.fixture(scope="session", autouse=True)
def _rank_pool():
    yield
    from tests.support import ranks

    ranks.close()
