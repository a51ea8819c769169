"""Passes on one rank's graph, with local shapes."""
