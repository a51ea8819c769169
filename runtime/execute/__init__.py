"""What runs a program: on a real rank, from a CUDA graph, or with all ranks in one process."""
