"""Everything that is timed. A topic is a module here with `measure(work)`: see `__main__`."""
