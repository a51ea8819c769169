"""What a program costs in FLOPs, memory and time."""
