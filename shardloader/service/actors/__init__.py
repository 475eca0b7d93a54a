"""What runs on the cluster: the dispatcher and the workers."""
