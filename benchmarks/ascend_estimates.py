"""What the Ascend kernels would cost, as the emulator counts and estimates it without data."""

from typing import Any
from unittest import mock

import torch

import harness
from basalt_npu import CAME
from basalt_npu.optim.engines.ascend.emulated import EmulatedProgram
from basalt_sim.emulator import plan_step
from basalt_sim.emulator.operator_cost import plan_operator
from basalt_sim.emulator.step_cost import BANDWIDTH
from shapes import Shapes, gpt2_small, lora, resnet18

_LLAMA_LAYER: Shapes = [*4 * [(4096, 4096)], *2 * [(11008, 4096), (4096,)], (4096, 11008)]
_BF16 = {"dtype": "bfloat16", "stochastic_rounding": True}

STEPS: dict[str, tuple[Shapes, dict[str, Any]]] = {
    "GPT-2 small": (gpt2_small(), {}),
    "GPT-2 small, bf16 weights rounded at random": (gpt2_small(), _BF16),
    "The same with bf16 momentum": (gpt2_small(), _BF16 | {"momentum_dtype": "bfloat16"}),
    "The same with int8 momentum": (gpt2_small(), _BF16 | {"momentum_dtype": "int8"}),
    "One layer of Llama 7B": (_LLAMA_LAYER, {}),
    "400 LoRA tensors of rank 16 and width 768": (lora(), {}),
    "The same at width 4096": (200 * [(16, 4096), (4096, 16)], {}),
    "The same of rank 32 and width 1280": (200 * [(32, 1280), (1280, 32)], {}),
    "ResNet-18": (resnet18(), {}),
    'ResNet-18, `factoring="auto"`': (resnet18(), {"factoring": "auto"}),
    "A batch of 4096 matrices of 16 × 16": ([(4096, 16, 16)], {}),
    "Narrow rows, 1,000,000 × 16": ([(1_000_000, 16)], {}),
}
# Rows, columns, and whether sum_r is given.
OPERATOR_CALLS = [
    (8192, 8192, False), (4096, 4096, False), (768, 768, False), (16, 65536, False),
    (65536, 16, False), (65536, 16, True),
]  # fmt: skip


def _time(seconds: float, floor_seconds: float) -> list[str]:
    return [f"{seconds * 1e6:,.0f}", f"{seconds / floor_seconds:.2f}"]


def _step_row(name: str) -> list[str]:
    """Each cell has the 950's figure, and that of A2/A3 if it differs."""
    shapes, options = STEPS[name]
    chips = []
    for soc in BANDWIDTH:
        cost = plan_step(shapes, soc=soc, **options)
        stats = cost.stats
        traffic = (stats.gm_bytes_read + stats.gm_bytes_written) / cost.floor_bytes
        counts = [str(stats.launches), f"{traffic:.2f}"]
        chips.append([*counts, *_time(stats.estimated_seconds, cost.floor_seconds)])
    return [name, *("; ".join(dict.fromkeys(cell)) for cell in zip(*chips, strict=True))]


def _operator_row(rows: int, cols: int, has_sum_r: bool) -> list[str]:
    cost = plan_operator(rows, cols, ("float32", "float32", "float32"), has_sum_r)
    stats = cost.stats
    traffic = (stats.gm_bytes_read + stats.gm_bytes_written) / cost.floor_bytes
    name = f"{rows} × {cols}" + (" with `sum_r`" if has_sum_r else "")
    floor_seconds = cost.floor_bytes / BANDWIDTH["950"]
    return [name, f"{traffic:.2f}", *_time(stats.estimated_seconds, floor_seconds)]


def _with_gradients(shapes: Shapes) -> list[torch.Tensor]:
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def host_cost() -> harness.Comparison:
    """All of a later ``step()`` on the Ascend route but its launches, under a schedule.

    The peer has as many tensors, but of one element each, so its time is the host's too.
    """
    shapes = lora()
    ours = CAME(_with_gradients(shapes), 1e-3, backend="emulator")
    peer = torch.optim.AdamW(_with_gradients(len(shapes) * [(1,)]), 1e-3, fused=True)

    def stepper(optimizer: torch.optim.Optimizer) -> Any:
        def step() -> None:
            optimizer.param_groups[0]["lr"] *= 0.999
            optimizer.step()

        return step

    name = "`AdamW(fused=True)` on as many tiny tensors"
    with mock.patch.object(EmulatedProgram, "launch", return_value=None):
        timings = harness.interleave({"ours": stepper(ours), name: stepper(peer)}, 31, calls=5)
    return harness.compare(
        f"The host's part in a step of {len(shapes)} LoRA tensors", timings, name
    )


def estimates_table() -> str:
    """Markdown tables: the whole step on both chips, its host cost, and ApplyCamePart4."""
    figures = ["Bytes over the floor", "Estimated µs", "Estimated time over the floor's"]
    steps = [_step_row(name) for name in STEPS]
    calls = [_operator_row(*call) for call in OPERATOR_CALLS]
    head = ["The whole step, float32 unless named (950; A2/A3)", "Launches", *figures]
    parts = [
        harness.markdown(head, steps),
        "These leave out the host, whose part is measured: a step on the Ascend route, without its "
        "launches and so without the calls into torch_npu.",
        harness.table([host_cost()]),
        harness.markdown(["ApplyCamePart4 on the 950, float32", *figures], calls),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(estimates_table())
