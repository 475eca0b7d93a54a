"""The public names, the version, and what a wheel needs of the C code."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
BATCHIFY = "Dict List NamedTuple Pad Stack Tuple"
# What is public stays public: a name may be added here, and never taken away.
PUBLIC = {
    "": """
        Array Audio Image
        ArrayDataset BoundedBudgetSampler Buckets Budget CausalLM CheckpointError Concat ConfigError
        ConstWidthBucket DataError DatasetLoader DistributedRandomSampler
        DistributedSequentialSampler ExpWidthBucket Field FixedBucketSampler LinearWidthBucket
        Documents Files Items Sliding Select Weighted split Steps
        Mix NumpyDataset OptimalBuckets Packed RandomSampler Ranks Rows SequentialSampler
        ShardWriter ShardedIterator ShardloaderError SimpleDataset SortedBucketSampler
        SortedSampler SplitSampler Tokens WorkerError batchify debug load pipes prepare service
    """,
    ".batchify": BATCHIFY,
    ".debug": "Profile print_graph profile to_dot to_mermaid to_networkx to_svg",
    ".gluon.batchify": BATCHIFY,
    ".gluon.loading": "ArrayDataset DatasetLoader NumpyDataset SimpleDataset",
    ".gluon.sampler": """
        BoundedBudgetSampler ConstWidthBucket ExpWidthBucket FixedBucketSampler
        LinearWidthBucket ShardedIterator SortedBucketSampler SortedSampler SplitSampler
    """,
    ".pipes": """
        ArraySpec BufferFullError Cursor Graph IterPipe MapPipe chunks concat iterable mux
        sequence traverse zip
    """,
    ".service": """
        Cluster ServiceError ShardingPolicy distribute from_dataset_id register_dataset start
        status
    """,
    ".testing": "check_pipe",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = importlib.import_module(f"shardloader{name}")
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(getattr(module, public) is not None for public in module.__all__)


@pytest.mark.parametrize("name", PUBLIC)
def test_inspect_finds_the_source_of_every_public_name(name):
    module = importlib.import_module(f"shardloader{name}")
    for value in (getattr(module, public) for public in module.__all__):
        source = inspect.getsource(value)
        assert inspect.ismodule(value) or re.search(rf"(class|def) {value.__name__}\b", source)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_and_the_site_list_the_public_names(name):
    listed = set(re.findall(r"`(?:\w+\.)?(\w+)`", (CHECKOUT / "docs/reference.md").read_text()))
    assert set(PUBLIC[name].split()) <= listed
    assert f"api/shardloader{name}.md" in (CHECKOUT / "mkdocs.yml").read_text()


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text(), re.M)
    assert versions[0] == importlib.import_module("shardloader").__version__


def test_the_c_code_takes_its_own_references_to_constants():
    """In the headers of Python 3.12 these macros take none, so such a wheel aborts on 3.11."""
    sources = list((CHECKOUT / "shardloader").rglob("*.[ch]"))
    assert sources and not [path.name for path in sources if "Py_RETURN_" in path.read_text()]
