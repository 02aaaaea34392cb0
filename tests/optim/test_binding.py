"""The extension trusts nothing that Python hands it."""

import subprocess
from pathlib import Path

import pytest
import torch

from basalt_npu import _cpu
from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._options import read_options
from basalt_npu.optim._task import Shard, Task
from basalt_npu.optim.state import new_state

ROOT = Path(__file__).parents[2]


def test_our_dlpack_structs_are_those_of_torchs_header():
    includes = [f"-I{ROOT / 'csrc' / 'came'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    source = Path(__file__).with_name("dlpack_layout.cpp")
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *includes, source], check=True)


def task(**changes):
    param, layout = torch.zeros(6, 10), layout_of((6, 10), "last_two", torch.float32)
    options, state = read_options({"lr": 1e-3}), new_state(param, layout)
    return Task(param, torch.ones(6, 10), state, options, layout, 0, None, 0, 0)._replace(**changes)


@pytest.mark.parametrize(
    "grad",
    [
        torch.ones(10, 6),
        torch.ones(10, 6).T,
        torch.ones(6, 10, dtype=torch.int8),
        torch.ones(6, 10, dtype=torch.float64),
        torch.ones(6, 10, device="meta"),
        torch.ones(6, 10).to_sparse(),
        torch._neg_view(torch.ones(6, 10)),
        "no tensor",
    ],
    ids=range(8),
)
def test_what_it_cannot_take_is_declined(grad):
    assert _cpu.Step([task(), task(grad=grad), task()], 1).declined == [1]


def test_a_layout_that_does_not_fit_the_tensors_steps_nothing():
    layout = task().layout
    assert _cpu.Step([task(layout=layout._replace(rows=10, cols=6))], 1).declined == [0]
    assert _cpu.Step([task(layout=layout._replace(state=layout.state[:3]))], 1).declined == [0]
    with pytest.raises(ValueError, match="must fit its shape"):
        _cpu.Step([task(layout=layout._replace(rows=7))], 1)


def test_a_shard_needs_its_sums_and_each_phase_runs_once():
    with pytest.raises(ValueError, match="needs that matrix's sums"):
        _cpu.ShardedStep([task(shard=Shard(12, 10, 120, {"norm": torch.zeros(2)}))], 1)
    with pytest.raises(ValueError, match="do not fit it: norm"):
        _cpu.ShardedStep([task(shard=Shard(6, 10, 60, {"norm": torch.zeros(1)}))], 1)
    step = _cpu.Step([task()], 1)
    step.run()
    with pytest.raises(ValueError, match="has run"):
        step.run()
