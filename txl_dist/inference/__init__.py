"""Using a trained model: scoring text and continuing it."""
