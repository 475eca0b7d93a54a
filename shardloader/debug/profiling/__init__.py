"""Profiles: meters time a pipe or a loader, a report sums them up, and the rest present it."""
