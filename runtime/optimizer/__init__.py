"""`distribute_optimizer`: each parameter is updated by one rank, which has its full tensor for the step."""
