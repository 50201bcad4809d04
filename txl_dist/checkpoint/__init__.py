"""Models and training state on disk, by parameter name and by lane. Nothing is keyed by rank."""
