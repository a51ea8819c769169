"""Passes that merge collectives, and move them so that compute hides them."""
