"""Graphviz pictures of graphs and timelines."""
