"""A training step in basalt_npu.runtime, against the same model in plain torch.nn.

Both sides start from the same weights and must report the same first loss. The peer is written to
be fast: fused AdamW, and torch's fused attention.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from basalt_npu import runtime as rt
from harness import THREADS, Comparison, compare, interleave, table

WIDTH, HEADS, BLOCKS, TOKENS, BATCH, VOCABULARY = 256, 4, 4, 128, 8, 256
LEARNING_RATE = 1e-3
Models = tuple[rt.Module, nn.Module]


class TorchBlock(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm2 = nn.LayerNorm(WIDTH)
        self.ffn1, self.ffn2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        query, key, value = (
            project(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout.p * self.training, is_causal=True
        )
        x = torch.add(x, self.dropout(self.output(mixed.transpose(1, 2).flatten(2))))
        branch: torch.Tensor = self.dropout(
            self.ffn2(F.gelu(self.ffn1(self.norm2(x)), approximate="tanh"))
        )
        return x + branch


def transformers(dropout: float) -> Models:
    ours = rt.Sequential.start(rt.BC).add(rt.Embedding(VOCABULARY, WIDTH))
    for _ in range(BLOCKS):
        block = rt.TransformerBlock(
            WIDTH, 4 * WIDTH, heads=HEADS, causal=True, dropout_probability=dropout
        )
        ours = ours.add(block)
    peer = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        *(TorchBlock(dropout) for _ in range(BLOCKS)),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCABULARY),
    )
    return ours.add(rt.LayerNorm(WIDTH)).add(rt.Linear(WIDTH, VOCABULARY)), peer


def cnns(side: int) -> Models:
    ours, peer = rt.Sequential.start(rt.BCHW), nn.Sequential()
    for inputs, outputs in ((1, 16), (16, 32)):
        ours = ours.add(rt.Conv2d(inputs, outputs, 3, padding=1)).add(rt.BatchNorm2d(outputs))
        ours = ours.add(rt.Activation(rt.Activation.Kind.RELU)).add(rt.MaxPool2d(2))
        peer.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)])
        peer.extend([nn.ReLU(), nn.MaxPool2d(2)])
    features = 32 * (side // 4) ** 2
    peer.extend([nn.Flatten(), nn.Linear(features, 10)])
    return ours.add(rt.Flatten()).add(rt.Linear(features, 10)), peer


def share_weights(ours: rt.Module, peer: nn.Module) -> None:
    transposed = {layer.weight for layer in peer.modules() if isinstance(layer, nn.Linear)}
    for source, target in zip(ours.parameters(), peer.parameters(), strict=True):
        values = source.to_torch().detach()
        target.detach().copy_(values.T if target in transposed else values.view_as(target))


def steps(models: Models, x: torch.Tensor, y: torch.Tensor) -> dict[str, Callable[[], object]]:
    ours, peer = models
    share_weights(ours, peer)
    inputs, targets = rt.Tensor.of(x), rt.Tensor.of(y)
    graph = rt.Graph()
    our_optimizer = rt.AdamW(ours.parameters(), LEARNING_RATE)
    peer_optimizer = torch.optim.AdamW(peer.parameters(), LEARNING_RATE, fused=True)

    def our_loss() -> rt.Tensor:
        logits = ours(inputs)
        return (logits if logits.rank == 2 else logits.reshape(len(y), -1)).cross_entropy(targets)

    def peer_loss() -> torch.Tensor:
        return F.cross_entropy(peer(x).flatten(0, -2), y)

    def our_step() -> None:
        our_loss().backward()
        our_optimizer.step()
        our_optimizer.zero_grad()
        graph.clear()

    def peer_step() -> None:
        peer_loss().backward()
        peer_optimizer.step()
        peer_optimizer.zero_grad()

    ours.eval(), peer.eval()
    losses = our_loss().item(), peer_loss().item()
    if not math.isclose(*losses, rel_tol=1e-5):
        raise AssertionError(f"the two models differ: losses {losses}")
    ours.train(), peer.train()
    return {"ours": our_step, "torch.nn": peer_step}


def run() -> list[Comparison]:
    torch.manual_seed(0)
    comparisons = []
    with rt.Basalt(threads=THREADS):
        tokens = torch.randint(VOCABULARY, (BATCH, TOKENS))
        for dropout in (0.0, 0.1):
            rivals = steps(transformers(dropout), tokens, tokens.roll(-1, 1).flatten())
            case = f"Transformer step: 4 blocks, width 256, 8 × 128 tokens, dropout {dropout:g}"
            timings = interleave(rivals, rounds=31)
            comparisons.append(compare(case, timings, "torch.nn"))
        for batch, side, calls in ((64, 28, 3), (32, 8, 20)):
            images, labels = torch.randn(batch, 1, side, side), torch.randint(10, (batch,))
            timings = interleave(steps(cnns(side), images, labels), rounds=31, calls=calls)
            case = f"CNN step: 2 convolutions, {batch} images of {side} × {side}"
            comparisons.append(compare(case, timings, "torch.nn"))
    return comparisons


if __name__ == "__main__":
    print(table(run()))
