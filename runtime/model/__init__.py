"""A model's parameters, gradients and buffers on one rank."""
