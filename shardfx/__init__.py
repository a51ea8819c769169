"""A JAX-style sharding compiler for PyTorch."""
