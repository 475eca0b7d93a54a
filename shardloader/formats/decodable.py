"""The medium of each suffix that `sl.Image` or `sl.Audio` decodes."""

_IMAGES = "jpg jpeg jpe jfif png webp gif bmp tif tiff ppm pgm pbm jp2 avif"
_SOUNDS = "wav flac ogg oga opus mp3 aif aiff au caf w64 sph"
DECODABLE = dict.fromkeys(_IMAGES.split(), "image") | dict.fromkeys(_SOUNDS.split(), "audio")
