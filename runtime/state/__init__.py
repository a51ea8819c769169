"""Gets values into and out of a sharded model without any rank holding all of them."""
