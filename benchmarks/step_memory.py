"""A step's memory beyond parameters, gradients and state. Linux only."""

import ctypes
import re
import statistics
from pathlib import Path

import torch

from basalt_npu import CAME
from came_step import GPT2, GPT2_BF16, OTHER_CAMES, Maker, Work, make_optimizer
from harness import THREADS, markdown


def _status_mib(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


def extra_mib(maker: Maker, work: Work) -> float:
    """The rise of the resident set's high-water mark during one step after the first."""
    optimizer = make_optimizer(maker, work)
    optimizer.step()
    rises = []
    for _ in range(3):
        ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse freed memory unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _status_mib("VmRSS")
        optimizer.step()
        rises.append(_status_mib("VmHWM") - before)
    return statistics.median(rises)


def memory_table() -> str:
    torch.set_num_threads(THREADS)
    rivals = {"Ours": CAME, **OTHER_CAMES}
    rows = [
        (work.name, *(f"{extra_mib(maker, work):.0f} MiB" for maker in rivals.values()))
        for work in (GPT2, GPT2_BF16)
    ]
    return markdown(("Case", *rivals), rows)


if __name__ == "__main__":
    print(memory_table())
