"""NumPy batches into torch, JAX or MXNet arrays; pinning and device copies."""

from shardloader.outputs.converter import Converter

__all__ = ["Converter"]
