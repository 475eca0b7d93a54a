import importlib
import json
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
    """What `record.py` recorded, with its data in a folder of this machine."""

    def __init__(self, root):
        with zipfile.ZipFile(HERE / "released.zip") as archive:
            archive.extractall(root)
        self.root = root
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
    return Released(tmp_path_factory.mktemp("released"))
