"""`load` and `DatasetLoader`: two kinds of spec on one engine."""
