"""One optimizer step, against fused AdamW and the other implementations of CAME, on any device.

python benchmarks/came_step.py                  # the CPU
python benchmarks/came_step.py --device cuda    # or npu, xpu, mps
"""

import argparse
import importlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import came_pytorch
import pytorch_optimizer
import torch

from basalt_npu import CAME
from harness import THREADS, Comparison, Timings, compare, interleave, table
from shapes import Shapes, gpt2_blocks, gpt2_small, lora, resnet18

ADAMW, CAME_PYTORCH = "fused AdamW", "came-pytorch"
Maker = Callable[..., torch.optim.Optimizer]
FUSED_ADAMW: Maker = partial(torch.optim.AdamW, fused=True)
OTHER_CAMES: dict[str, Maker] = {
    CAME_PYTORCH: came_pytorch.CAME,
    "pytorch_optimizer": partial(pytorch_optimizer.CAME, foreach=False),
    "pytorch_optimizer, foreach": partial(pytorch_optimizer.CAME, foreach=True),
}


class Work(NamedTuple):
    """A model's parameters."""

    name: str
    shapes: Shapes
    dtype: torch.dtype = torch.float32
    channels_last: bool = False


GPT2 = Work("GPT-2 small, fp32", gpt2_small())
GPT2_BF16 = Work("GPT-2 small, bf16", gpt2_small(), torch.bfloat16)
LORA = Work("400 LoRA tensors, fp32", lora())
RESNET = Work("ResNet-18, fp32", resnet18())
MODELS = (GPT2, GPT2_BF16, LORA, RESNET)


def make_optimizer(maker: Maker, work: Work, device: str = "cpu") -> torch.optim.Optimizer:
    """Each rival has weights and gradients of its own, so none finds them in the cache."""
    torch.manual_seed(0)
    params = [torch.empty(shape, dtype=work.dtype, device=device) for shape in work.shapes]
    if work.channels_last:
        params = [p.to(memory_format=torch.channels_last) if p.dim() == 4 else p for p in params]
    for param in params:
        param.uniform_(-0.03, 0.03).requires_grad_()
        param.grad = torch.empty_like(param).uniform_(-0.01, 0.01)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CAME: the state will take")
        return maker(params, lr=1e-4, weight_decay=0.01)


def race(work: Work, rivals: dict[str, Maker], rounds: int, device: str) -> Timings:
    """A step's time includes the wait for the device to finish it."""
    wait = torch.get_device_module(device).synchronize

    def stepper(maker: Maker) -> Callable[[], object]:
        optimizer = make_optimizer(maker, work, device)
        return lambda: (optimizer.step(), wait())

    return interleave({name: stepper(maker) for name, maker in rivals.items()}, rounds)


def variants(work: Work, *options: dict[str, Any]) -> dict[str, Maker]:
    """Our optimizer with each set of options, under the name of its row."""
    return {
        ", ".join([work.name, *(f"`{key}={value!r}`" for key, value in each.items())]): partial(
            CAME, **each
        )
        for each in options
    }


def against_adamw(device: str) -> Iterator[Comparison]:
    channels_last = RESNET._replace(name=f"{RESNET.name}, channels_last", channels_last=True)
    for work, *options in (
        (GPT2, {}, {"nonfinite": "propagate"}, {"momentum_dtype": "int8"}),
        (GPT2_BF16, {}, {"stochastic_rounding": False}),
        (LORA, {}),
        (RESNET, {}, {"factoring": "auto"}),
        (channels_last, {}, {"factoring": "auto"}),
    ):
        # Two rivals at a time: with more, the small models would fall out of the cache.
        for name, maker in variants(work, *options).items():
            timings = race(work, {name: maker, ADAMW: FUSED_ADAMW}, 61, device)
            yield compare(name, timings, ADAMW, name)


def against_cames(device: str) -> Iterator[Comparison]:
    for work in MODELS:
        timings = race(work, {"ours": CAME, **OTHER_CAMES}, 9, device)
        original, *others = (compare(work.name, timings, peer) for peer in OTHER_CAMES)
        yield from (original, min(others, key=lambda each: each.speed))


def engines(device: str) -> Iterator[Comparison]:
    """The engine that takes over on any device."""
    for work in (Work("GPT-2's blocks, fp32", gpt2_blocks()), LORA):
        ((name, ours),) = variants(work, {"backend": "torch"}).items()
        timings = race(work, {name: ours, CAME_PYTORCH: came_pytorch.CAME}, 9, device)
        yield compare(name, timings, CAME_PYTORCH, name)


CASES = {case.__name__: case for case in (against_adamw, against_cames, engines)}


def run(name: str, device: str = "cpu") -> list[Comparison]:
    torch.set_num_threads(THREADS)
    return list(CASES[name](device))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    arguments = parser.parse_args()
    if arguments.device.startswith("npu"):
        importlib.import_module("torch_npu")
    module = torch.get_device_module(arguments.device)
    if not module.is_available():
        parser.error(f"--device {arguments.device}: torch {torch.__version__} finds no such device")
    if hasattr(module, "set_device") and torch.device(arguments.device).index is not None:
        module.set_device(arguments.device)
    if hasattr(module, "get_device_name"):
        print(module.get_device_name(), end="\n\n")
    for name in arguments.case or CASES:
        print(table(run(name, arguments.device)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
