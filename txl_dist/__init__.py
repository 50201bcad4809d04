"""Distributed training for Transformer-XL."""
