"""Whether a file is named like an image, a sound or a video."""

import mimetypes

from shardloader.formats.decodable import DECODABLE

_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own, which are the same on every host
_MEDIA = {suffix[1:]: kind.partition("/")[0] for suffix, kind in _TYPES.items()}
_MEDIA |= DECODABLE | {"m4a": "audio"}


def medium(name: str) -> str | None:
    """Whether a file, or a tar's field, is named like an "image", "audio" or "video"."""
    kind = _MEDIA.get(name.rpartition(".")[2].lower())
    return kind if kind in ("image", "audio", "video") else None
