"""Makes a window's rows into batches: fields, padding, packing and transforms."""
