"""ApplyCamePart4 in place, against a plain stream of the same bytes and against torch."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from basalt_npu import apply_came_part4, apply_came_part4_
from harness import THREADS, Comparison, compare, interleave, table

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STREAM, EAGER, COMPILED = "`param.add_(m)`", "eager formula", "compiled formula"


def make_operands(rows: int, cols: int, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
    torch.manual_seed(0)
    param, m = (torch.empty(rows, cols, dtype=dtype).uniform_(-1, 1) for _ in range(2))
    r, c = torch.rand(rows) + 0.5, torch.rand(cols) + 0.5
    sums = (r * cols, c * rows, float(rows * cols))
    return param, m, r.to(dtype), c.to(dtype), 0.01, 1e-4, 0.9999, *sums


def formula_(
    param: Tensor, m: Tensor, r: Tensor, c: Tensor, weight_decay: float, lr: float, beta3: float,
    sum_u_r: Tensor, sum_u_c: Tensor, sum_u_rc: float,
) -> None:  # fmt: skip
    """The specification's formula as one would write it in torch."""
    rows, cols = param.shape
    denom = beta3 * r.float().sum() / rows + (1 - beta3) * sum_u_rc / (cols * rows)
    r.copy_(beta3 * r.float() + (1 - beta3) / cols * sum_u_r)
    c.copy_(beta3 * c.float() + (1 - beta3) / rows * sum_u_c)
    root = (torch.outer(r.float(), c.float()) / denom).sqrt()
    param.copy_((1 - lr * weight_decay) * param.float() - lr * m.float() / root)


def bind(function: Callable[..., object], *shape_and_dtype: Any) -> Callable[[], object]:
    """Each rival has operands of its own, so none finds them in the cache."""
    return partial(function, *make_operands(*shape_and_dtype))


def stream(param: Tensor, m: Tensor, *_: object) -> None:
    param.add_(m)


def large() -> Iterator[Comparison]:
    for rows, cols in ((4096, 4096), (50257, 768)):
        for name, dtype in DTYPES.items():
            rivals = {"ours": apply_came_part4_, STREAM: stream}
            timings = interleave({k: bind(f, rows, cols, dtype) for k, f in rivals.items()}, 41)
            yield compare(f"{rows}×{cols}, {name}", timings, STREAM)


def formulas() -> Iterator[Comparison]:
    for name, dtype in DTYPES.items():
        compiled = torch.compile(formula_, fullgraph=True, dynamic=False)
        rivals = {"ours": apply_came_part4_, EAGER: formula_, COMPILED: compiled}
        timings = interleave({k: bind(f, 4096, 4096, dtype) for k, f in rivals.items()})
        yield compare(f"4096×4096, {name}", timings, EAGER)
        yield compare(f"4096×4096, {name}", timings, COMPILED)


def fresh_output() -> Iterator[Comparison]:
    rivals = {"ours": apply_came_part4, "`param + m`": lambda param, m, *_: param + m}
    timings = interleave({k: bind(f, 4096, 4096) for k, f in rivals.items()})
    yield compare("4096×4096, fp32, new outputs", timings, "`param + m`")


def skewed() -> Iterator[Comparison]:
    square = "ours at 1024×1024"
    for rows, cols in ((16, 65536), (65536, 16)):
        for name, dtype in DTYPES.items():
            shapes = {"ours": (rows, cols), square: (1024, 1024)}
            rivals = {k: bind(apply_came_part4_, *shape, dtype) for k, shape in shapes.items()}
            timings = interleave(rivals, 31, calls=20)
            yield compare(f"{rows}×{cols}, {name}", timings, square)


def tiny() -> Iterator[Comparison]:
    rivals = {"ours": bind(apply_came_part4_, 8, 8), EAGER: bind(formula_, 8, 8)}
    yield compare("8×8, fp32", interleave(rivals, 31, calls=200), EAGER)


CASES = (large, formulas, fresh_output, skewed, tiny)


def run(names: list[str] | None = None) -> list[Comparison]:
    torch.set_num_threads(THREADS)
    return [row for case in CASES if not names or case.__name__ in names for row in case()]


if __name__ == "__main__":
    print(table(run(sys.argv[1:])))
