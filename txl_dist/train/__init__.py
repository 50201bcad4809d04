"""Training: the loop, and the engines, schedule, saves and logs that it sequences."""
