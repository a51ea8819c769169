"""One call of a sharded model, from its arguments to its results. `calls.py` has the flow."""
