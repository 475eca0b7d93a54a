"""Reads Parquet and Arrow IPC files. Only these modules and the Parquet writer import pyarrow."""
