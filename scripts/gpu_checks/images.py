"""Checks of `sl.Image(on_device=True)` against the default decoder."""

from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np

import shardloader as sl
from gpu_checks import captures
from gpu_checks.data import Case

NEEDS = ["PIL", "simplejpeg", "cykooz_resizer", "torchcodec"]
#: The most that an image may differ on average. Another crop or flip differs by tens of levels.
LEVELS = 3


def write_images(folder, count):
    """Waves of color, mostly as plain JPEG. A device's decoder may refuse the other kinds."""
    import PIL.Image

    kinds = [("RGB", "jpg", {})] * 4 + [
        ("RGB", "jpg", {"subsampling": 0}),
        ("RGB", "jpg", {"progressive": True}),
        ("L", "jpg", {}),
        ("CMYK", "jpg", {}),
        ("RGB", "png", {}),
    ]
    generator = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        places = np.indices(generator.integers(120, 500, 2)).transpose(1, 2, 0)
        waves = np.sin(places @ generator.normal(0, 0.03, (2, 3)) + generator.uniform(0, 6, 3))
        mode, suffix, options = kinds[number % len(kinds)]
        image = PIL.Image.fromarray((128 + 100 * waves).astype(np.uint8)).convert(mode)
        image.save(folder / f"{number:04}.{suffix}", quality=90, **options)


def checks(data, trainer):
    if missing := [module for module in NEEDS if not find_spec(module)]:
        yield f"on_device needs {', '.join(missing)}", None
        return
    write_images(folder := data.folder / "images", 360 if trainer.on_gpu else 18)

    def load(image, **options):
        fields = {"image": sl.Image("data", size=96, **image)}
        return sl.load(sl.Files(folder), 8, fields=fields, shuffle=True, index=True, **options)

    def decode_on_device(image, workers):
        options = {"output": "torch", "device": trainer.device, "workers": workers}
        return load(image | {"on_device": True}, **options)

    def check(image, workers):
        copies, expected = [], Case("images", partial(load, image)).expected
        with decode_on_device(image, workers) as loader:
            for batch in trainer.placed(loader, device=trainer.device):
                trainer.queue_work(2)
                copies.append(trainer.copy(batch))
        trainer.compare([rest for _, *rest in copies], [rest for _, *rest in expected])
        for (got, *_), (pixels, *_) in zip(copies, expected, strict=True):
            got = got.cpu().numpy()
            assert (got.dtype, got.shape) == (pixels.dtype, pixels.shape)
            worst = np.abs(got.astype(int) - pixels).mean(axis=(1, 2, 3)).max()
            assert worst <= LEVELS, f"an image differs by {worst:.1f} levels on average"

    def check_captures(moment):
        with decode_on_device(random, "auto") as loader:
            expected = [[tensor.cpu().numpy() for tensor in batch.values()] for batch in loader]
        with decode_on_device(random, "auto") as loader:
            moment(trainer, loader, expected)

    random = {"crop": "random", "flip": True}
    settings = [{}, random, {"crop": None, "channels_first": False}]
    for image, workers in [*product(settings, ["auto"]), (random, (1, 2)), (random, 0)]:
        yield f"on_device, {image}, {workers=}", partial(check, image, workers)
    for name, moment in captures.MOMENTS.items():
        yield f"on_device, and a capture {name}", partial(check_captures, moment)
