"""`Sound`: reads as little of a sound file as its format and place allow."""

from shardloader.collate.decoders.base import RowFile, whole_file
from shardloader.collate.decoders.flac_parts import flac_part
from shardloader.collate.decoders.sound_files import (
    HEAD_BYTES,
    Samples,
    mended,
    read_header,
    read_mono,
    seeks_in_place,
    stated_header,
)


class Sound:
    """Making one reads and checks the `header`. `data` is the whole file, if that has been read."""

    def __init__(self, file: RowFile, data: bytes | None) -> None:
        self._file, self._path, self._is_whole = file, None, False
        self._data = head = b"" if data else file.read(0, HEAD_BYTES)
        if head.startswith(b"fLaC") and (header := stated_header(head)):
            self.header = header
        elif file.local_path and seeks_in_place(head):
            self._path = file.local_path
            self.header = read_header(head, self._path)
        else:
            self._read_whole(data)

    def mono(self, first: int, count: int) -> Samples:
        """The mean of the channels of `count` frames, from `first` on."""
        if not (self._is_whole or self._path):
            if (part := flac_part(self._file, self._data, self.header, first, count)) is not None:
                return part
            self._read_whole(None)
        return read_mono(self._data, self.header, count, first, self._path)

    def _read_whole(self, data: bytes | None) -> None:
        self._data, self._is_whole = mended(data or whole_file(self._file)), True
        self.header = read_header(self._data)
