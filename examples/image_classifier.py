"""Train a torch classifier on a folder of images, with one folder for each class.

    python image_classifier.py [FOLDER]

Without a folder it makes one up: JPEG and PNG files of stripes that run across or down.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch

import shardloader as sl


def write_images(folder):
    rng = np.random.default_rng(0)
    for number in range(400):
        name, axis = [("across", 0), ("down", 1)][number % 2]
        stripes = np.sin(np.indices(rng.integers(48, 96, 2))[axis] / rng.uniform(1, 3))
        pixels = 128 + stripes[..., None] * rng.uniform(60, 120, 3)
        path = Path(folder, name, f"{number}.{rng.choice(['jpg', 'png'])}")
        path.parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(pixels.astype(np.uint8)).save(path)


def data(folder):
    files = sl.Files(folder, label="folder")
    fields = {"image": sl.Image("data", size=32, crop="random", flip=True), "label": "label"}
    return sl.load(files, 16, fields=fields, shuffle=True, output="torch"), files.classes


def train(folder):
    loader, classes = data(folder)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 5, stride=2),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(16, len(classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    print("classes:", classes)
    with loader:
        for epoch in range(3):
            losses = []
            for batch in loader:
                logits = model(batch["image"] / 127.5 - 1)
                loss = torch.nn.functional.cross_entropy(logits, batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as images:
            write_images(images)
            train(images)
