"""Means to study a trained model: how far it looks, and where."""
