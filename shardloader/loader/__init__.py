"""`load` and `DatasetLoader`: two kinds of job on one engine."""
