"""A small byte-level transformer with a static key-value cache, for when no pretrained model can be had."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, LAYERS, CONTEXT = 256, 4, 4, 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.keys = nn.Buffer(torch.zeros(1, HEADS, CONTEXT, WIDTH // HEADS))
        self.values = nn.Buffer(torch.zeros(1, HEADS, CONTEXT, WIDTH // HEADS))

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        query, key, value = self.project(x).view(1, -1, 3 * HEADS, WIDTH // HEADS).transpose(1, 2).chunk(3, dim=1)
        self.keys.index_copy_(2, positions, key)
        self.values.index_copy_(2, positions, value)
        attended = F.scaled_dot_product_attention(query, self.keys, self.values, visible)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TinyTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_byte = nn.Embedding(256, WIDTH)
        self.embed_position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Scores each byte that could follow these tokens."""
        x = self.embed_byte(tokens) + self.embed_position(positions)
        visible = torch.arange(CONTEXT, device=tokens.device) <= positions[:, None]
        for block in self.blocks:
            x = block(x, positions, visible)
        return self.head(x[:, -1])

    @torch.no_grad()
    def generate(self, prompt: bytes, count: int) -> list[int]:
        device = self.embed_byte.weight.device
        tokens = torch.tensor([list(prompt)], device=device)
        positions = torch.arange(len(prompt), device=device)
        generated = []
        for _ in range(count):
            tokens = self(tokens, positions).argmax(-1, keepdim=True)
            positions = positions[-1:] + 1
            generated.append(tokens)
        return torch.cat(generated).flatten().tolist()
