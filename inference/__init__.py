"""Inference: `Localiser`, batches of files, shots, tracking and output files."""
