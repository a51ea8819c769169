"""Passes that trade time for device memory."""
