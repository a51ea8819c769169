"""Models that cannot be traced in one piece, in the per-rank view. `calls.py` has the flow."""
