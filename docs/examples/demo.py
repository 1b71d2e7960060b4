"""Train a small transformer to count on 4 CPU ranks, then resume from its checkpoint on 2 ranks."""

import resume
import torch
from torch import nn

TOKENS, WIDTH, LENGTH, BATCH = 50, 64, 16, 8


class Transformer(nn.Module):
    learning_rate = 3e-3

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden, nn.Transformer.generate_square_subsequent_mask(LENGTH))
        return self.head(hidden).flatten(0, 1).clone()


def build():
    model = Transformer()
    return model, model.blocks


def loss_of(model, step, rank, ranks):
    """Return the loss on this rank's part of the batch. The batch is the same for any number of ranks."""
    starts = torch.randint(TOKENS, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = ((starts + torch.arange(LENGTH + 1)) % TOKENS).chunk(ranks)[rank]
    return nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())


if __name__ == "__main__":
    resume.main(build, loss_of, steps=12, save_at=6)
