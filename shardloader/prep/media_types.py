"""Whether a file is named like an image, a sound or a video."""

import mimetypes

_IMAGES = "jpg jpeg jpe jfif png webp gif bmp tif tiff ppm pgm pbm jp2 avif"
_SOUNDS = "wav flac ogg oga opus mp3 aif aiff au caf w64 sph"
DECODABLE = dict.fromkeys(_IMAGES.split(), "image") | dict.fromkeys(_SOUNDS.split(), "audio")
"""The medium of each suffix that `sl.Image` or `sl.Audio` decodes."""

_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own, which are the same on every host
_MEDIA = {suffix[1:]: kind.partition("/")[0] for suffix, kind in _TYPES.items()}
_MEDIA |= DECODABLE | {"m4a": "audio"}


def medium(name: str) -> str | None:
    """Whether a file, or a tar's field, is named like an "image", "audio" or "video"."""
    kind = _MEDIA.get(name.rpartition(".")[2].lower())
    return kind if kind in ("image", "audio", "video") else None
