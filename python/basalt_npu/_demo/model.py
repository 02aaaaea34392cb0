"""A small causal transformer over bytes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT, HEADS = 64, 4


class Block(nn.Module):
    """Causal attention and a feed-forward layer, each added to its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_heads(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = torch.add(x, self.from_heads(heads.transpose(1, 2).flatten(2)))
        return torch.add(x, self.feed_forward(x))


class ByteTransformer(nn.Module):
    """Predicts each byte from those before it. The default size is the demo's."""

    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.bytes = nn.Parameter(0.1 * torch.randn(256, width))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        blocks = (Block(width) for _ in range(depth))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte of windows of CONTEXT + 1 bytes."""
        windows = windows.long()
        logits = self.layers(functional.embedding(windows[:, :-1], self.bytes) + self.positions)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
