"""These tests need a CUDA build of torch, and no GPU: `make test-cuda`."""

import tests.cuda.null.library  # noqa: F401 (before torch)
