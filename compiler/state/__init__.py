"""The Python state that a step can read and write: finding it, comparing it and restoring it."""
