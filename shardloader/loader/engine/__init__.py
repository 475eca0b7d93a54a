"""Carries a plan out: keeps workers busy, and delivers their batches in order."""
