"""Passes that give every tensor a layout, and put collectives where layouts differ."""
