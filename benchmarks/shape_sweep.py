"""Looks for cliffs: one step on many kinds of shape, against came-pytorch.

Every shape has about 2^19 weights or more. Name some kinds to run only those, and set
BASALT_NPU_ISA to sweep another instruction set.
"""

import argparse
import math
import warnings
from collections.abc import Iterator
from functools import partial

import came_pytorch
import torch

from basalt_npu import CAME
from harness import THREADS, Comparison, compare, interleave, table
from shapes import Shapes

WEIGHTS = 2**19
PEER, CONTIGUOUS = "came-pytorch", "ours, contiguous"


def filled(*sides: int) -> tuple[int, ...]:
    """The shape that ends in these sides and has just enough weights."""
    return (math.ceil(WEIGHTS / math.prod(sides)), *sides)


KINDS: dict[str, Shapes] = {
    "vector": [(WEIGHTS,)],
    "tall": [(2**20, 1), (2**18, 4), *map(filled, (2, 3, 7, 8, 9, 16, 17, 31, 33, 65, 768))],
    "wide": [filled(rows)[::-1] for rows in (1, 2, 3, 4, 8, 16, 100)],
    "filters": [
        *(filled(side, side) for side in (1, 2, 3, 5, 7, 11, 16, 17, 21, 31)),
        *(filled(1, 3), filled(3, 1), (160, 160, 9, 9), (256, 256, 11, 1), (67000, 1, 31)),
    ],
    "lines": [
        *((192, 192, 1, 17), (192, 192, 17, 1), (1024, 1024, 1)),
        *(filled(1, length) for length in (33, 63, 64, 129, 300, 4096)),
        *(filled(length, 1) for length in (63, 129, 300)),
    ],
    "batches": [
        *((768, 768, 3), filled(64, 3), filled(100, 3), filled(81, 5), filled(16, 7)),
        *(filled(2, 33), filled(3, 100), filled(4, 65), filled(4, 257), filled(4, 513)),
        *(filled(16, 32), filled(32, 32), filled(64, 64), filled(65, 65)),
    ],
}
CONVOLUTIONS: Shapes = [(256, 256, 3, 3), (512, 512, 3, 3), (128, 128, 7, 7)]


def make_param(
    shape: tuple[int, ...], dtype: str, layout: torch.memory_format = torch.contiguous_format
) -> torch.Tensor:
    param = torch.empty(shape, dtype=getattr(torch, dtype), memory_format=layout)
    param.uniform_(-0.03, 0.03).requires_grad_()
    param.grad = torch.empty_like(param).uniform_(-0.01, 0.01)
    return param


def against_peer(shapes: Shapes, weights: str, momentum: str) -> Iterator[Comparison]:
    makers = {"ours": partial(CAME, momentum_dtype=momentum), PEER: came_pytorch.CAME}
    for shape in shapes:
        steps = {
            name: maker([make_param(shape, weights)], lr=1e-4, weight_decay=0.01).step
            for name, maker in makers.items()
        }
        yield compare(str(shape), interleave(steps), PEER)


def channels_last(weights: str, momentum: str) -> Iterator[Comparison]:
    layouts = {"ours": torch.channels_last, CONTIGUOUS: torch.contiguous_format}
    for shape in CONVOLUTIONS:
        for factoring in ("last_two", "matrix"):
            maker = partial(CAME, lr=1e-4, factoring=factoring, momentum_dtype=momentum)
            steps = {
                name: maker([make_param(shape, weights, layout)]).step
                for name, layout in layouts.items()
            }
            case = f"{shape}, channels_last, {factoring}"
            yield compare(case, interleave(steps), CONTIGUOUS)


def run(
    names: list[str] | None = None, weights: str = "float32", momentum: str = "float32"
) -> list[Comparison]:
    torch.set_num_threads(THREADS)
    warnings.filterwarnings("ignore", "CAME: the state will take")
    cases = {name: against_peer(shapes, weights, momentum) for name, shapes in KINDS.items()}
    cases["channels_last"] = channels_last(weights, momentum)
    return [row for name in names or cases for row in cases[name]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)} and channels_last")
    parser.add_argument("--weights", default="float32", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--momentum", default="float32", choices=("float32", "bfloat16", "int8"))
    args = parser.parse_args()
    print(table(run(args.kinds, args.weights, args.momentum)))
