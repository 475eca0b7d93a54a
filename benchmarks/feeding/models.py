"""Training steps. None reads a value back, so the trainer runs ahead of the device."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from benchmarks.conditions import cores
from benchmarks.feeding.clock import DEVICE, ON_GPU, sized
from benchmarks.media import CLASSES
from benchmarks.workloads import CATEGORIES, ID_FIELDS, text_sentences

HIDDEN, EMBEDDING = sized(1024, 16, 4), sized(32, 4, 2)
Step = Callable[[dict], None]


def training(model: nn.Module, loss_of: Callable[[dict], torch.Tensor]) -> Step:
    if not ON_GPU:
        # torch's threads spin while they wait for each other, so they leave the loader some cores.
        torch.set_num_threads(max(1, cores() // 2))
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=1e-3, momentum=0.9)

    def step(batch: dict) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def layers(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), *hidden, nn.Linear(HIDDEN, outputs))


def mlp() -> Step:
    model = layers(64, 1)
    return training(model, lambda batch: mse_loss(model(batch["x"]), batch["x"][:, :1]))


def embeddings() -> Step:
    """The fields have a part each of one table, so that one lookup serves them all."""
    table = nn.Embedding(len(ID_FIELDS) * CATEGORIES, EMBEDDING)
    head = layers(len(ID_FIELDS) * EMBEDDING + 13, 1)
    starts = torch.arange(len(ID_FIELDS), device=DEVICE) * CATEGORIES

    def loss_of(batch: dict) -> torch.Tensor:
        ids = torch.stack([batch[name] for name in ID_FIELDS], 1) + starts
        logits = head(torch.cat([table(ids).flatten(1), batch["numbers"]], 1))
        return binary_cross_entropy_with_logits(logits[:, 0], batch["label"])

    return training(nn.ModuleList([table, head]), loss_of)


def text_classifier() -> Step:
    words = 1 + max(int(sentence.max()) for sentence in text_sentences())
    table, head = nn.Embedding(words, EMBEDDING, padding_idx=0), layers(EMBEDDING, 3)

    def loss_of(batch: dict) -> torch.Tensor:
        mean = table(batch["ids"]).sum(1) / batch["ids_length"][:, None]
        return cross_entropy(head(mean), batch["label"])

    return training(nn.ModuleList([table, head]), loss_of)


def resnet() -> Step:
    from torchvision.models import resnet18

    model = resnet18(num_classes=CLASSES).to(memory_format=torch.channels_last)

    def loss_of(batch: dict) -> torch.Tensor:
        pixels = batch["image"].contiguous(memory_format=torch.channels_last) / 255
        return cross_entropy(model(pixels), batch["label"])

    return training(model, loss_of)
