"""Every public name is documented in full, and the examples in docstrings work.

An example is a doctest. It starts with the names of `NAMES`, in a folder that has the files of the
fixture `files`.
"""

import builtins
import doctest
import enum
import importlib
import inspect
import io
import json
import re
import tarfile

import numpy as np
import pytest

import shardloader as sl

PACKAGES = ("batchify", "debug", "pipes", "service")
NAMES = {"np": np, "sl": sl} | {name: getattr(sl, name) for name in PACKAGES}
MODULES = ["", *(f".{name}" for name in PACKAGES), ".testing"]
MODULES += [".gluon.batchify", ".gluon.loading", ".gluon.sampler"]
# These import a framework, and their classes' methods are that framework's hooks.
ADAPTERS = (".lightning", ".huggingface")

MADE_BY_THE_PACKAGE = {"Cluster", "Cursor", "Graph", "Profile"}
WITHOUT_ERRORS_OF_THEIR_OWN = {
    *("Pipe.apply", "IterPipe.split", "Sampler.for_epoch", "SimpleDataset"),
    *("Cursor.set_state", "Cursor.open", "Cursor.on_close", "Cursor.gauge"),
    *("Dataset.transform", "Dataset.transform_first"),
}
# What an example needs, by what it mentions. Those for Ray and MXNet are only compiled.
NEEDS = {
    "Ray or MXNet": r"service\.start|shardloader\.gluon",
    "a model": r"\bmodel\b",
    "an extra": r'"torch"|sl\.Image|sl\.Audio|to_networkx',
    "nothing": "",
}


def documented(modules, methods=True):
    """The public functions and classes of modules, and the classes' methods, each once."""
    found = {}
    for suffix in modules:
        module = importlib.import_module(f"shardloader{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                found.setdefault(value, f"sl{suffix}.{name}")
            for base in value.__mro__ if methods and inspect.isclass(value) else ():
                for key, member in vars(base).items():
                    is_method = inspect.isfunction(member) or isinstance(member, property)
                    if is_method and key[0] != "_" and base.__module__.startswith("shardloader"):
                        found.setdefault(member, f"sl{suffix}.{name}.{key}")
    return {name: value for value, name in found.items()}


def sections(value):
    """A docstring's sections by their titles. The summary has the title ""."""
    text = inspect.cleandoc(value.__doc__ or "")
    summary, *rest = re.split(r"^(\w+):\n", text, flags=re.M)
    return {"": summary.strip(), **dict(zip(rest[::2], rest[1::2], strict=True))}


def entries(section):
    return re.findall(r"^    (\S+): \S", section, re.M)


def parameters(value):
    if inspect.isclass(value):
        if issubclass(value, Exception | enum.Enum) or value.__name__ in MADE_BY_THE_PACKAGE:
            return []
        if value.__init__ is object.__init__:
            return []
        value = value.__init__
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    given = inspect.signature(value).parameters.values()
    return [stars.get(p.kind, "") + p.name for p in given if p.name != "self"]


def check_complete(value):
    parts = sections(value)
    assert parts[""].split("\n\n")[0].endswith("."), "it has no summary"
    if isinstance(value, property):
        return
    assert entries(parts.get("Args", "")) == parameters(value)
    if inspect.isfunction(value):
        assert ("Returns" in parts) == (value.__annotations__["return"] is not None)
    errors = entries(parts.get("Raises", ""))
    if parameters(value) and value.__qualname__ not in WITHOUT_ERRORS_OF_THEIR_OWN:
        assert errors, "it has no Raises"
    for error in errors:
        assert any(hasattr(home, error) for home in (builtins, sl, sl.pipes, sl.service)), error
    examples = doctest.DocTestParser().get_examples(parts.get("Example", ""))
    assert examples, "it has no Example"
    for example in examples:
        compile(example.source, "<example>", "single")


def run_example(name):
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, dict(NAMES), name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False)
    assert not runner.run(test, out=report.append).failed, "".join(report)


PUBLIC = documented(MODULES)


def needing(what):
    """The names whose examples need this, and nothing that comes before it in `NEEDS`."""
    examples = {name: sections(value).get("Example") for name, value in PUBLIC.items()}
    return [
        name
        for name, text in examples.items()
        if text and what == next(need for need in NEEDS if re.search(NEEDS[need], text))
    ]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    ids = [list(range(1, 2 + row % 9)) for row in range(200)]
    rows = np.arange(len(ids))
    with sl.ShardWriter(folder / "shards", shard_rows=100) as writer:
        writer.write_batch({"ids": ids, "label": rows % 2, "score": rows % 5, "user": rows // 4})
    with sl.ShardWriter(folder / "corpus") as writer:
        writer.write_batch({"ids": ids})
    for name in ("web", "code"):
        (folder / name).symlink_to("corpus")
    (folder / "fineweb").mkdir()
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 10_000  # llm.c's magic number, its version, and the tokens
    tokens = np.resize(np.array([1, 2, 3, 50256], "<u2"), header[2])
    (folder / "fineweb" / "0.bin").write_bytes(header.tobytes() + tokens.tobytes())
    (folder / "qa.jsonl").write_text(json.dumps({"question": "Why?", "answer": "Because."}) + "\n")
    return folder


@pytest.fixture
def among_files(files, tmp_path, monkeypatch):
    """Work in a folder of the example's own, since some examples write."""
    for path in files.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_summary_its_arguments_its_errors_and_an_example(name):
    check_complete(PUBLIC[name])


@pytest.mark.parametrize("name", needing("nothing"))
def test_an_example_works(name, among_files):
    run_example(name)


@pytest.mark.extras
@pytest.mark.parametrize("name", needing("an extra"))
def test_an_example_that_needs_an_extra_works(name, among_files, tmp_path):
    import PIL.Image
    import soundfile

    for label in ("cat", "dog"):
        (tmp_path / "photos" / label).mkdir(parents=True)
        PIL.Image.new("RGB", (32, 32)).save(tmp_path / "photos" / label / "0.jpg")
    (tmp_path / "train").symlink_to("photos")
    (tmp_path / "speech").mkdir()
    sound = io.BytesIO()
    soundfile.write(sound, np.zeros(800), 8000, format="FLAC")
    with tarfile.open(tmp_path / "speech" / "0.tar", "w") as archive:
        for member, data in {"0.flac": sound.getvalue(), "0.txt": b"silence"}.items():
            header = tarfile.TarInfo(member)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    run_example(name)


MODELS = """
import lightning, torch, transformers
import shardloader as sl

config = transformers.GPT2Config(
    vocab_size=16, n_positions=2048, n_embd=4, n_layer=1, n_head=1, pad_token_id=0
)

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
    def training_step(self, batch):
        return (self.weight * batch["ids"]).mean()
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

models = {
    "sl.CausalLM": transformers.GPT2LMHeadModel(config),
    "sl.huggingface.check_packing": transformers.GPT2LMHeadModel(config),
    "sl.lightning.DataModule": Module(),
    "sl.huggingface.Trainer": transformers.GPT2ForSequenceClassification(config),
}
for name, source in examples.items():
    exec(compile(source, name, "exec"), {"sl": sl, "model": models.get(name)})
"""


@pytest.mark.extras
def test_the_adapters_are_documented_and_the_examples_that_train_run(
    among_files, tmp_path, run_with_frameworks
):
    adapters = documented(ADAPTERS, methods=False)
    for value in adapters.values():
        check_complete(value)
    for name in ("train", "val"):
        (tmp_path / name).symlink_to("shards")
    chosen = adapters | {name: PUBLIC[name] for name in needing("a model")}
    examples = {name: doctest.script_from_examples(value.__doc__) for name, value in chosen.items()}
    # In a process of their own, since trainers print and keep global state.
    (tmp_path / "trains.py").write_text(f"examples = {examples!r}\n{MODELS}")
    run_with_frameworks(tmp_path / "trains.py", cwd=tmp_path)
