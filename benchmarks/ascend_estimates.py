"""What the Ascend kernels would cost, as the emulator counts and estimates it without data."""

import statistics
import timeit
from typing import Any
from unittest import mock

import torch

from basalt_npu import CAME
from basalt_npu.optim.engines.ascend_emulator import EmulatorLauncher
from basalt_sim.emulator import plan_step
from basalt_sim.emulator.operator_cost import plan_operator
from basalt_sim.emulator.step_cost import BANDWIDTH
from shapes import Shapes, gpt2_small, lora

_LLAMA_LAYER: Shapes = [*4 * [(4096, 4096)], *2 * [(11008, 4096), (4096,)], (4096, 11008)]
_ALL_AT_RANDOM = {"dtype": "bfloat16", "momentum_dtype": "bfloat16", "stochastic_rounding": True}

STEPS: dict[str, tuple[Shapes, dict[str, Any]]] = {
    "GPT-2 small": (gpt2_small(), {}),
    "GPT-2 small, bf16 weights": (gpt2_small(), {"dtype": "bfloat16"}),
    "and bf16 momentum, both rounded at random": (gpt2_small(), _ALL_AT_RANDOM),
    "400 LoRA tensors": (lora(), {}),
    "One layer of Llama 7B": (_LLAMA_LAYER, {}),
    "Narrow rows, 1,000,000 × 16": ([(1_000_000, 16)], {}),
    "A batch of 4096 matrices of 16 × 16": ([(4096, 16, 16)], {}),
}
# Rows, columns, and whether sum_r is given.
OPERATOR_CALLS = [
    (8192, 8192, False), (4096, 4096, False), (768, 768, False), (16, 65536, False),
    (65536, 16, False), (65536, 16, True),
]  # fmt: skip


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _time(seconds: float, floor_seconds: float) -> list[str]:
    return [f"{seconds * 1e6:,.0f}", f"{seconds / floor_seconds:.2f}"]


def _step_row(name: str, soc: str) -> list[str]:
    shapes, options = STEPS[name]
    cost = plan_step(shapes, soc=soc, **options)
    stats = cost.stats
    traffic = (stats.gm_bytes_read + stats.gm_bytes_written) / cost.floor_bytes
    chip = "A2/A3" if soc == "a2" else soc
    counts = [str(stats.launches), f"{traffic:.2f}"]
    return [name, chip, *counts, *_time(stats.estimated_seconds, cost.floor_seconds)]


def _operator_row(rows: int, cols: int, has_sum_r: bool) -> list[str]:
    cost = plan_operator(rows, cols, ("float32", "float32", "float32"), has_sum_r)
    stats = cost.stats
    traffic = (stats.gm_bytes_read + stats.gm_bytes_written) / cost.floor_bytes
    name = f"{rows} × {cols}" + (" with `sum_r`" if has_sum_r else "")
    floor_seconds = cost.floor_bytes / BANDWIDTH["950"]
    return [name, f"{traffic:.2f}", *_time(stats.estimated_seconds, floor_seconds)]


def _host_seconds(shapes: Shapes) -> float:
    """The median time of a step that checks, plans and writes its table, but launches nothing."""
    params = [torch.zeros(shape) for shape in shapes]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer = CAME(params, 1e-3, backend="emulator")
    with mock.patch.object(EmulatorLauncher, "load"):
        return statistics.median(timeit.repeat(optimizer.step, number=1, repeat=21))


def estimates_table() -> str:
    """Two Markdown tables: the whole step on both chips, and ApplyCamePart4 on the 950."""
    figures = ["Bytes over the floor", "Estimated µs", "Estimated time over the floor's"]
    steps = [_step_row(name, soc) for name in STEPS for soc in BANDWIDTH]
    calls = [_operator_row(*call) for call in OPERATOR_CALLS]
    parts = [
        _table(["The whole step, float32 unless named", "Chip", "Launches", *figures], steps),
        "These leave out the host, which checks and plans each tensor in Python. For the 400 LoRA "
        f"tensors that was measured here at {_host_seconds(lora()) * 1e3:.0f} ms a step, so many "
        "small tensors are bound by the host.",
        _table(["ApplyCamePart4 on the 950, float32", *figures], calls),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(estimates_table())
