"""The small language model that the topic `padding` trains."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS = 2_048, 128, 2


class LanguageModel(nn.Module):
    """One causal transformer block. Words beyond the vocabulary share its last id."""

    def __init__(self, longest: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(longest, WIDTH)
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, batch: dict) -> torch.Tensor:
        """The loss on each next word. A packed sentence sees, and predicts, only itself."""
        ids = batch["ids"].long().clamp(max=VOCABULARY - 1)
        targets, mask = functional.pad(ids[:, 1:], (0, 1)), None
        if (segment := batch.get("ids_segment")) is not None:
            mask = (segment[:, None, :, None] == segment[:, None, None, :]).tril()
            targets = targets * (segment == functional.pad(segment[:, 1:], (0, 1)))
        positions = batch.get("ids_position", torch.arange(ids.shape[1]))
        state = self.words(ids) + self.positions(positions)
        heads = self.attend(state).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(*heads, mask, is_causal=mask is None)
        state = state + self.merge(seen.transpose(1, 2).flatten(2))
        logits = self.predict(state + self.feed(state)).flatten(0, 1)
        loss = functional.cross_entropy(logits, targets.flatten(), ignore_index=0, reduction="sum")
        return loss / targets.count_nonzero().clamp(min=1)
