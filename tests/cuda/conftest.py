"""These tests need a CUDA build of torch, and no GPU: `make test-cuda`."""

import tests.cuda.null.library  # noqa: F401 (before torch)

# isort: split
from tests.support import ranks

ranks.preload_first("tests.cuda.null.library")
