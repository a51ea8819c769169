"""Passes that cut the graph into stages, and follow a schedule over microbatches."""
