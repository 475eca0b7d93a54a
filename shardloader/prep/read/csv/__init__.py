"""CSV and TSV: the dialect, the header, the cells and their types."""
