"""Worker processes: starting and supervising them, and passing values through shared memory."""
