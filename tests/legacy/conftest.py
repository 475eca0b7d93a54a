import importlib
import io
import json
import lzma
import shutil
import sqlite3
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Recorded pickles name this module, and workers must be able to import it too.
sys.path.append(str(HERE))
cases = importlib.import_module("released_cases")


class Released:
    """What was recorded of a release, with its data in a folder of this machine."""

    def __init__(self, version, file, root):
        with zipfile.ZipFile(file) as archive:
            archive.extractall(root)
        self.version, self.root = version, root
        self.folder = (root / "data").rename(f"{root}/".ljust(len(cases.PLACEHOLDER), "_"))
        self.expected = json.loads((root / "expected.json").read_text())

    def _placed(self, data):
        return data.replace(cases.PLACEHOLDER.encode(), bytes(self.folder))

    def pickle(self, name):
        return self._placed((self.root / "pickles" / name).read_bytes())

    def work_dir(self, path):
        shutil.copytree(self.root / "work", path)
        with closing(sqlite3.connect(path / "dispatcher.sqlite", isolation_level=None)) as db:
            db.create_function("placed", 1, self._placed)
            db.execute("UPDATE entries SET value = placed(value)")
        return path


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Release 0.1.0."""
    return Released("0.1.0", HERE / "released.zip", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def released_0_2_0(tmp_path_factory):
    file = io.BytesIO(lzma.decompress((HERE / "released-0.2.0.zip.xz").read_bytes()))
    return Released("0.2.0", file, tmp_path_factory.mktemp("released"))
