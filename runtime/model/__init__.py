"""A model's parameters, gradients and buffers on one rank."""

from shardfx.runtime.model import dispatch  # noqa: F401  (gives ShardedTensor its ops)
