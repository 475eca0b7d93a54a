"""Builds a corpus in a hidden folder, and moves it into place only when it is complete.

The work goes on in a hidden folder inside the destination, which may be a mount point. While the
destination holds no whole corpus, it has the marker that makes `load` refuse it. Once the new
corpus is whole, the moves that remain are written down, so that any later run can finish them.
"""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from shardloader.errors import ConfigError, DataError
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.file_systems import MANIFEST_FILES, LocalFileSystem
from shardloader.formats.storage.folders import InputFolder
from shardloader.formats.storage.listing import INCOMPLETE
from shardloader.prep.advice import flag
from shardloader.prep.read.chunk import listing
from shardloader.prep.saved import owned_names
from shardloader.prep.source_kinds import has_shard_suffix
from shardloader.prep.write.lock import locked

_VERSION = 1


class WorkFolder:
    """The hidden folder in which a corpus is built. While open, it locks the destination.

    An error in the input or the settings removes the work. After any other failure, such as a full
    disk, the work is kept for the next run.
    """

    def __init__(self, out: Path) -> None:
        self.out = out
        self._hidden = out / ".prep"
        self.corpus, self.scratch = self._hidden / "corpus", self._hidden / "scratch"
        self._job, self._moves = self._hidden / "job", self._hidden / "moves.json"
        self._begun = self._was_incomplete = False

    def __enter__(self) -> Self:
        self._lock = ExitStack()
        self._lock.enter_context(locked(self.out))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:
            shutil.rmtree(self.scratch, ignore_errors=True)
            if self._begun and isinstance(error, ConfigError | DataError):
                shutil.rmtree(self._hidden, ignore_errors=True)
                if not self._corpus_files([], []):
                    (self.out / INCOMPLETE).unlink(missing_ok=True)
            with suppress(OSError):
                self._hidden.rmdir()  # only if it is empty

    def recover(self) -> bool:
        """Finish moving an earlier run's corpus into place. Returns whether there was one."""
        if not self._moves.exists():
            return False
        self._was_incomplete = (self.out / INCOMPLETE).exists()
        moves = json.loads(self._moves.read_bytes())
        if moves["version"] > _VERSION:
            raise DataError(f"{self.out}: a newer shardloader was writing here; finish with that")
        folders = sorted({(self.out / name).parent for name in moves["new"] + moves["old"]})
        for folder in folders:
            folder.mkdir(exist_ok=True)
            (folder / INCOMPLETE).touch()  # empty, so that it needs no room on a full disk
            _sync(folder)
        for name in moves["old"]:
            (self.out / name).unlink(missing_ok=True)
        for name in moves["new"]:
            if (self.corpus / name).exists():
                shutil.move(self.corpus / name, self.out / name)
        for folder in reversed(folders):
            _sync(folder)
            (folder / INCOMPLETE).unlink()
            with suppress(OSError):
                folder.rmdir()  # a split that the new corpus does not have
        self._job.unlink(missing_ok=True)
        self._moves.unlink()
        shutil.rmtree(self._hidden)
        return True

    def check_free(
        self, splits: list[str], files: list[str], inputs: Iterable[str], overwrite: bool
    ) -> None:
        """Refuse to replace a corpus without `overwrite`, and an input even with it.

        One that could not be loaded until this call recovered it counts as interrupted work.
        """
        old = self._corpus_files(splits, files)
        replaced = {(self.out / name).resolve() for name in old}
        for name in inputs:
            if Path(name).resolve() in replaced:
                raise ConfigError(
                    f"{name} is an input, but counts as part of the corpus in {self.out}; "
                    "choose another --out"
                )
        if old and not (overwrite or self._was_incomplete):
            raise ConfigError(
                f"{self.out} already holds a corpus ({listing(old[:3])}), which is not known to "
                "come from the same inputs and settings; choose another folder, or replace it "
                f"with {flag('overwrite', True)}"
            )
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)

    def begin(self, job: str, splits: list[str], resume: bool) -> None:
        """Start a run. The shards of an interrupted one are kept only if its `job` was the same."""
        self._begun = True
        if not self._corpus_files(splits, []):
            (self.out / INCOMPLETE).touch()
        if not (resume and self._job.exists() and self._job.read_bytes() == job.encode()):
            self._job.unlink(missing_ok=True)
            if self.corpus.exists():
                shutil.rmtree(self.corpus)
                _sync(self._hidden)  # so that no crash leaves those shards under the new job
            self._job.write_text(job)  # If a crash loses this, the next run starts over.
        for split in splits:
            (self.corpus / split).mkdir(parents=True, exist_ok=True)
            (self.corpus / split / INCOMPLETE).touch()

    def publish(self, splits: list[str]) -> None:
        new = [
            str(path.relative_to(self.corpus))
            for path in self.corpus.rglob("[!.]*")
            if path.is_file() and path.name != INCOMPLETE
        ]
        for split in splits:
            _sync(self.corpus / split)
        old = sorted(set(self._corpus_files(splits, [])) - set(new))
        moves = {"version": _VERSION, "job": self._job.read_text(), "new": new, "old": old}
        with atomic_file(self._moves) as file:
            file.write(json.dumps(moves).encode())
        self.recover()

    def _corpus_files(self, splits: list[str], files: list[str]) -> list[str]:
        """What `load` would read here, and what goes with it. Other files are left alone."""
        names = ["", *owned_names(self.out), *splits, *files]
        for split in filter(None, names[:]):
            own = [*owned_names(self.out / split), *(files if split in splits else ())]
            names += [f"{split}/{name}" for name in own if Path(name).suffix]
        found = []
        for path in (self.out / name for name in dict.fromkeys(names)):
            inside = sorted(InputFolder(LocalFileSystem(), str(path)).match("*")[0])
            found += [path / n for n in inside if has_shard_suffix(n) or n in MANIFEST_FILES]
            if path.is_file():
                found.append(path)
        return [str(path.relative_to(self.out)) for path in found]


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system can
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
