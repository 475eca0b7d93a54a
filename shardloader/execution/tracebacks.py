"""Tracebacks without our own frames."""

import os
from types import CodeType, TracebackType

from shardloader.errors import redacted

FULL_TRACEBACKS = "SHARDLOADER_FULL_TRACEBACKS"
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def fold(error: BaseException, bystander: CodeType | None = None) -> None:
    """Drop this package's frames, and that of a method that only let the error through. The
    notes that say where it arose lose the secrets in their URLs."""
    if isinstance(notes := getattr(error, "__notes__", None), list):
        notes[:] = [redacted(note) if isinstance(note, str) else note for note in notes]
    if os.environ.get(FULL_TRACEBACKS, "0") not in ("", "0"):
        return
    kept = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if code is bystander:
            bystander = None  # further down, it belongs to another stage of the same class
        elif not code.co_filename.startswith(PACKAGE):
            kept.append(entry)
        entry = entry.tb_next
    folded = None
    for entry in reversed(kept):
        line = entry.tb_lineno or entry.tb_frame.f_lineno or 0  # a signal may strike between lines
        folded = TracebackType(folded, entry.tb_frame, entry.tb_lasti, line)
    error.with_traceback(folded)
