"""Saving and resuming a run: when, what, and whether saved state still suits it."""
