"""Batches of at most 30 seconds of speech, padding included, from WebDataset tar shards.

The shards are made up: tones of 1 to 8 seconds at two rates, each with a transcript.
"""

import io
import tarfile
import tempfile

import numpy as np
import soundfile

import shardloader as sl

RATE = 16_000


def write_shards(folder):
    rng = np.random.default_rng(0)
    for shard, rate in enumerate([16_000, 22_050]):
        with tarfile.open(f"{folder}/speech-{shard:03}.tar", "w") as tar:
            for number in range(40):
                hertz, time = rng.integers(100, 400), np.arange(0, rng.uniform(1, 8), 1 / rate)
                flac = io.BytesIO()
                soundfile.write(flac, 0.3 * np.sin(2 * np.pi * hertz * time), rate, format="FLAC")
                for suffix, content in ("flac", flac.getvalue()), ("txt", b"%d hertz" % hertz):
                    member = tarfile.TarInfo(f"{shard}-{number:04}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def data(folder):
    fields = {"audio": sl.Audio("flac", rate=RATE), "text": "txt"}
    recipe = sl.Budget(30 * RATE, by="audio")
    return sl.load(folder + "/speech-{000..001}.tar", recipe, fields=fields, shuffle=True)


def show(folder):
    clips = samples = cells = 0
    with data(folder) as loader:
        for batch in loader:
            audio, lengths, texts = batch["audio"], batch["audio_length"], batch["text"]
            print(f"{len(audio):2} clips in {audio.size / RATE:.1f} s, the first of {texts[0]}")
            clips, samples, cells = clips + len(audio), samples + lengths.sum(), cells + audio.size
    print(f"{clips} clips, {1 - samples / cells:.0%} padding")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shards:
        write_shards(shards)
        show(shards)
