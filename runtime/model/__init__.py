"""A model's parameters, gradients and buffers on one rank."""

from shardfx.runtime.model import copying, dispatch  # noqa: F401  (they complete ShardedTensor)
