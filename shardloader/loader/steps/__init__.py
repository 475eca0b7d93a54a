"""`load` with `steps`, and the named mixes that come with them."""
