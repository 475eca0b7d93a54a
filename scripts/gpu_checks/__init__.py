"""The checks of `scripts/check_gpu`. A group of them yields a name and a function for each."""
