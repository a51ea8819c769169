"""What runs a program on a rank. Nothing else touches process groups."""
