"""What rewrites a program. `driver` lists the passes in order."""
