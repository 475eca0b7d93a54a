"""A pipe as a graph of named stages, and its picture for notebooks."""
