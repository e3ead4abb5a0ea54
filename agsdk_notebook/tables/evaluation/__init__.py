"""Evaluation of a table job's answers against a ground truth: scores, comparisons and estimated shares."""
