"""Planners that write parts of a spec from the graph. None of them changes a graph that will run."""
