"""What runs in the processes that talk to Ray on a user's behalf. See `service.link`."""
