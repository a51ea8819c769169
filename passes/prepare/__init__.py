"""Passes that put the captured graph in the form that sharding expects."""
