"""Verifies every model of some libraries, at a tiny size, under dp, fsdp and a pipeline."""
