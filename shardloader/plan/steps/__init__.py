"""Steps that are the same on any number of ranks. Every constant here decides users' streams.

A step has a slot for each of its batches. Each lane fills an equal part of the slots from its own
windows, and each rank takes an equal part of them. Neither depends on the other's number.
"""
