"""Who takes part, and the settings among which each one's best is found."""

from dataclasses import dataclass

from benchmarks.conditions import cores
from benchmarks.entrants.job import Job

OURS, NUMPY = "shardloader", "numpy"
TORCH_ROWS, TORCH_VECTORISED = "torch-rows-2", "torch-vectorised-2"


@dataclass(frozen=True)
class Entrant:
    title: str
    module: str
    package: str
    converts: bool = False


ENTRANTS = {
    OURS: Entrant("shardloader", "ours", "shardloader"),
    NUMPY: Entrant("NumPy loop", "numpy_loop", "numpy"),
    "torch-rows-0": Entrant("torch, per row, 0 workers", "torch_loader", "torch"),
    TORCH_ROWS: Entrant("torch, per row, 2 workers", "torch_loader", "torch"),
    "torch-vectorised-0": Entrant("torch, vectorised, 0 workers", "torch_loader", "torch"),
    TORCH_VECTORISED: Entrant("torch, vectorised, 2 workers", "torch_loader", "torch"),
    "grain": Entrant("Grain", "grain_loader", "grain"),
    "tf.data": Entrant("tf.data", "tf_data", "tensorflow-cpu", converts=True),
    "datasets": Entrant("Hugging Face datasets", "hf_datasets", "datasets", converts=True),
    "litdata": Entrant("litdata", "litdata_loader", "litdata", converts=True),
    "spdl": Entrant("SPDL", "spdl_loader", "spdl"),
}


def settings(name: str, job: Job) -> list[dict]:
    """Keyword arguments for the entrant's `batches`."""
    large = job.name in ("images", "speech")
    # Shared memory for large batches and a pipe for small ones; torch tries both.
    workers = {"workers": cores(), "tensors": large}
    if name.startswith("torch"):
        fixed = {"vectorised": "vectorised" in name, "workers": int(name[-1])}
        # A task that decodes is a whole shard, and that many tensors exhaust the descriptors.
        if job.codec or name == "torch-vectorised-0":
            return [fixed]
        return [fixed | {"tensors": tensors} for tensors in (False, True)]
    return {
        "grain": [{"threads": 0}, {"threads": cores()}, {"processes": cores()}],
        "spdl": [
            {"threads": 1},
            {"threads": cores()},
            {"threads": 2 * cores(), "thread_queue": True},
            {"processes": cores()},
        ],
        "tf.data": [{"parallel": False}, {"parallel": True}],
        "datasets": [{"workers": 0}, workers],
        "litdata": [{"workers": 0}, workers],
    }.get(name, [{}])
