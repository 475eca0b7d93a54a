"""From chunks to stored columns: a first pass settles types, and a second applies them."""
