"""shardfx in other libraries' training loops. Each module needs the extra of the same name."""
