"""Dense, ragged, text and object columns, datasets of them, and the gather kernel."""
