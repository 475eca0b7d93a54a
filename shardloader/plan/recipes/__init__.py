"""Batch recipes: which rows of a window form which batch, from their lengths alone."""
