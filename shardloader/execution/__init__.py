"""Executors, which run tasks inline, on threads or in processes, and the ordered dispatcher."""
