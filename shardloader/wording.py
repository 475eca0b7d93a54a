"""Phrases that messages and reports share."""

from contextvars import ContextVar

#: The name of the command that is running, if errors are to advise its flags.
COMMAND = ContextVar("command", default="")
_OR_SKIP = ', or pass on_error="skip"'

#: What optional features need. A feature with the name of an extra has that extra's packages.
PACKAGES = {
    "audio": "soundfile>=0.13 miniaudio>=1.71 soxr>=0.5",
    "bfloat16": "ml_dtypes",
    "chat": "transformers>=5.25 jinja2>=3.1.6",
    "delta": "deltalake>=1.8",
    "device-image": "torchcodec>=1.0",
    "hdf5": "h5py>=3.12",
    "hdf5-filters": "hdf5plugin",
    "http": "fsspec[http]",
    "hub": "huggingface_hub",
    "image": "pillow>=11.3 simplejpeg>=1.9 cykooz.resizer>=4.0.1,<5;platform_machine!='aarch64'",
    "jax": "jax>=0.4.35",
    "mxnet": "mxnet==1.9.1 numpy<1.24 pyarrow<26",
    "ray": "ray>=2.61",
    "s3": "s3fs>=2025.9",
    "safetensors": "safetensors>=0.6",
    "text": "tokenizers",
    "torch": "torch>=2.1 ml_dtypes",
    "viz": "networkx",
    "zarr": "zarr>=3.1",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def option(in_python: str, in_command: str) -> str:
    """An option as the reader of an error would write it."""
    is_usual = not in_command.startswith(("--files", "--dtype"))
    has_flag = COMMAND.get() in ("index", "inspect") or (COMMAND.get() and is_usual)
    return in_command if has_flag else in_python


def fields_option() -> str:
    if COMMAND.get() == "index":  # It has no --fields.
        return (
            "fields=[...] in sl.load; a manifest describes all fields, so load this folder "
            "without one"
        )
    return option("fields=[...]", "--fields")


def or_skip() -> str:
    return option(_OR_SKIP, "")


def without_or_skip(message: object) -> str:
    """For a reader who has passed that already, or who cannot."""
    return str(message).replace(_OR_SKIP, "")


def other_readers() -> str:
    """What reads the files that are no shards."""
    tokens, files = (
        option("sl.Documents and sl.Tokens", "--dtype and --eos"),
        option("sl.Files", "--files"),
    )
    return (
        f"`shardloader prep` makes shards of text and tables, {tokens} read flat token files, "
        f"and {files} reads any files, one a row"
    )


def install_hint(feature: str) -> str:
    """The command that installs what a feature needs.

    It names the packages and not our extra, for which pip would look on an index.
    """
    return "run: pip install " + " ".join(f'"{package}"' for package in PACKAGES[feature].split())
