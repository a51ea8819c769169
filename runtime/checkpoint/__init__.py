"""Saving and loading, under any spec and world size."""
