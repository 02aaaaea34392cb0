"""The models and data that the convergence benchmark trains, and the rates that it tries."""

import functools
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from basalt_npu import CAME
from basalt_npu._demo import corpus, training
from basalt_npu._demo.model import CONTEXT, ByteTransformer

ADAMW, PLAIN, CORRECTED = "AdamW", "plain CAME", "corrected CAME"
AUTO, INT8, NEAREST = (f"{CORRECTED}, {each}" for each in ("auto", "int8", "to nearest"))


def _corrected(**options: Any) -> Callable[..., Optimizer]:
    return functools.partial(CAME, bias_correction=True, **options)


# These are not searched. They run on one problem, at two rates.
VARIANTS = {
    f"{CORRECTED}, `betas[2]` 0.999": _corrected(betas=(0.9, 0.999, 0.999)),
    f"{CORRECTED}, `betas[2]` 0.99": _corrected(betas=(0.9, 0.999, 0.99)),
    f"{CORRECTED}, clip at 0.5": _corrected(clip_threshold=0.5),
    f"{CORRECTED}, no clip": _corrected(clip_threshold=1e9),
    INT8: _corrected(momentum_dtype="int8"),
}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    ADAMW: training.OPTIMIZERS["AdamW"],
    PLAIN: CAME,
    CORRECTED: _corrected(),
    AUTO: _corrected(factoring="auto"),
    NEAREST: _corrected(stochastic_rounding=False),
    **VARIANTS,
}
PRETRAINED = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Problem:
    """What to train, for how long, and at which peak rates for each optimizer.

    Attributes:
        model: Makes a module that maps a batch of examples to its loss.
        examples: Gives the training examples and the held-out ones, one in each row.
        rates: Where each optimizer's search starts.
        repeated: How many of an optimizer's best rates get every seed. The others get one.
        batches: Draws the batches, from the examples, the batch size, the steps and a seed.
    """

    title: str
    model: Callable[[], nn.Module]
    examples: Callable[[], tuple[Tensor, Tensor]]
    batch: int
    steps: int
    seeds: int
    rates: dict[str, list[float]]
    repeated: int = 1
    batches: Callable[[Tensor, int, int, int], Iterable[Tensor]] = training.batches


@functools.cache
def byte_windows() -> tuple[Tensor, Tensor]:
    """The demo's default text."""
    return training.split(training.byte_tokens(corpus.read(None)))


@functools.cache
def source_windows() -> tuple[Tensor, Tensor]:
    """The standard library's top-level modules, in windows that predict no byte twice."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b"".join(module.read_bytes() for module in modules)
    windows, held_out = training.split(training.byte_tokens(source))
    return windows[::CONTEXT], held_out


def batches_without_repeats(examples: Tensor, size: int, steps: int, seed: int) -> Iterable[Tensor]:
    """Random batches, in which no example comes twice."""
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))
    return examples[order[: steps * size].view(steps, size)]


@functools.cache
def token_windows() -> tuple[Tensor, Tensor]:
    """The demo's default text, in the pretrained model's tokens."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(corpus.read(None).decode(), verbose=False)
    return training.split(torch.tensor(tokens.input_ids), most_held_out=32)


class Pretrained(nn.Module):
    """distilgpt2 without dropout. The weights are float32, and the products bfloat16."""

    def __init__(self, lora: bool) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.network: nn.Module = AutoModelForCausalLM.from_pretrained(PRETRAINED)
        if lora:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(r=16, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
            self.network = get_peft_model(self.network, config)
        self.eval()

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            logits = self.network(windows[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


@functools.cache
def digits() -> tuple[Tensor, Tensor]:
    """scikit-learn's 8×8 digits, as 64 pixels and then the label. The last third is held out."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    examples = torch.column_stack([pixels / 16, labels]).float()
    boundary = len(examples) * 2 // 3
    return examples[:boundary], examples[boundary:]


class ConvNet(nn.Module):
    """Three 3×3 convolutions and a 1×1, each with batch norm, then a mean over the image."""

    def __init__(self) -> None:
        super().__init__()
        convolutions = (
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
            nn.Conv2d(32, 64, 3, padding=1, bias=False),
            nn.Conv2d(64, 64, 1, bias=False),
        )
        blocks = (nn.Sequential(c, nn.BatchNorm2d(c.out_channels), nn.ReLU()) for c in convolutions)
        self.layers = nn.Sequential(
            *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
        )

    def forward(self, examples: Tensor) -> Tensor:
        logits = self.layers(examples[:, :-1].reshape(-1, 1, 8, 8))
        return functional.cross_entropy(logits, examples[:, -1].long())


def _rates(lowest: float, factor: int, count: int) -> list[float]:
    return [lowest * factor**power for power in range(count)]


PROBLEMS = {
    "demo": Problem(
        "The demo's transformer",
        ByteTransformer,
        byte_windows,
        batch=training.BATCH,
        steps=400,
        seeds=3,
        rates={
            **dict.fromkeys((ADAMW, CORRECTED), _rates(2e-3, 2, 3)),
            PLAIN: _rates(1.25e-4, 2, 3),
        },
    ),
    "long": Problem(
        "A smaller transformer",
        functools.partial(ByteTransformer, width=64, depth=2),
        byte_windows,
        batch=4,
        steps=3000,
        seeds=3,
        rates={**dict.fromkeys((ADAMW, CORRECTED), _rates(2e-3, 2, 3)), PLAIN: _rates(5e-4, 2, 3)},
    ),
    "source": Problem(
        "Python source",
        functools.partial(ByteTransformer, width=96, depth=2),
        source_windows,
        batch=training.BATCH,
        steps=1200,
        seeds=2,
        repeated=2,
        rates=dict.fromkeys((ADAMW, CORRECTED), _rates(2e-3, 2, 3)),
        batches=batches_without_repeats,
    ),
    "digits": Problem(
        "A convolutional net",
        ConvNet,
        digits,
        batch=32,
        steps=200,
        seeds=3,
        repeated=4,
        rates={
            **dict.fromkeys((ADAMW, CORRECTED, AUTO), _rates(4e-3, 2, 6)),
            PLAIN: _rates(2.5e-4, 2, 6),
        },
    ),
    "finetune": Problem(
        "distilgpt2 in full",
        functools.partial(Pretrained, lora=False),
        token_windows,
        batch=2,
        steps=30,
        seeds=1,
        rates=dict.fromkeys((ADAMW, CORRECTED), _rates(6.25e-5, 2, 3)),
    ),
    "lora": Problem(
        "distilgpt2 with LoRA",
        functools.partial(Pretrained, lora=True),
        token_windows,
        batch=2,
        steps=30,
        seeds=3,
        rates=dict.fromkeys((ADAMW, CORRECTED), _rates(4e-3, 2, 3)),
    ),
}
