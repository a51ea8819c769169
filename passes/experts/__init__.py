"""Passes that find routed experts, and decide how tokens reach them."""
