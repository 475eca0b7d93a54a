"""NumPy batches into torch, JAX or MXNet arrays; pinning and device copies."""
