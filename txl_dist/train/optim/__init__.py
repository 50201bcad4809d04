"""The optimizer, its learning-rate schedule, and weight averaging."""
