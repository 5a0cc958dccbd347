"""Evaluation: benchmarks, scenes, ground truth, scoring, tables, figures and SAM masks."""
