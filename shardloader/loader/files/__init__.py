"""The job behind the full form: whole files, opened and sampled by the user's own functions."""
