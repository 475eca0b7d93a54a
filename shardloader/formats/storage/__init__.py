"""Where the bytes are: listing, local and remote files, and the download cache."""
