"""Reads .npy and .npz files."""
