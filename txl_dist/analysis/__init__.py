"""Tools to study a trained model: how far back it attends, and to what."""
