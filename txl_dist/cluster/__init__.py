"""Rank discovery, the process group, the heartbeat and the stop request."""
