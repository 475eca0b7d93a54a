"""Folder trees with one file a row."""
