"""Training: the loop, the run around it, splits, the feature cache and ablations."""
