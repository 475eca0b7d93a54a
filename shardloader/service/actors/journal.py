"""The dispatcher's state in SQLite. It holds registered code, so it is as trusted as code is."""

import pickle
import sqlite3
from pathlib import Path
from typing import Any

from shardloader.errors import CheckpointError
from shardloader.service.records import read_dataset, read_job, read_job_state, record_of

VERSION = 3  # earlier versions differ only in their pickles, which `legacy` opens
# The process of a dispatcher that Ray restarts may take this long to let go of the file.
_LOCK_SECONDS = 5
_READERS = {"dataset": read_dataset, "job": read_job, "standing": read_job_state}


class Journal:
    """Values by kind and key, stored as plain data. Without a path it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self._db: sqlite3.Connection | None = None
        if path is None:
            return
        try:
            self._db = sqlite3.connect(path, timeout=_LOCK_SECONDS)
            self._prepare(self._db, path)
        except sqlite3.Error as error:
            self.close()
            busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            cause = "another service is using it" if busy else error
            raise CheckpointError(f"{path}: {cause}; choose another work_dir") from None

    def _prepare(self, db: sqlite3.Connection, path: Path) -> None:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            self.close()
            raise CheckpointError(
                f"{path} has format version {version}, newer than this shardloader's {VERSION}; "
                "upgrade shardloader"
            )
        # A commit then outlives the process without waiting for the disk.
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS entries (kind, key, value, PRIMARY KEY (kind, key));"
            f"PRAGMA user_version = {VERSION};"
        )

    def read(self, kind: str) -> dict[str, Any]:
        if self._db is None:
            return {}
        rows = self._db.execute("SELECT key, value FROM entries WHERE kind = ?", [kind])
        return {key: _READERS[kind](pickle.loads(value)) for key, value in rows}

    def write(self, key: str, **values: Any) -> None:
        """Store a value of each kind, all or none."""
        if self._db is not None:
            with self._db:
                rows = [(kind, key, pickle.dumps(record_of(v), 5)) for kind, v in values.items()]
                self._db.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def delete(self, key: str, *kinds: str) -> None:
        if self._db is not None:
            with self._db:
                rows = [(kind, key) for kind in kinds]
                self._db.executemany("DELETE FROM entries WHERE kind = ? AND key = ?", rows)

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
