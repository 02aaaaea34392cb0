"""The extension trusts nothing that Python hands it."""

import subprocess
from pathlib import Path

import pytest
import torch

from basalt_npu import _cpu
from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._options import Numbers, Settings
from basalt_npu.optim._slot import Format, Held, Shard, Slot
from basalt_npu.optim._state.live import new_state

ROOT = Path(__file__).parents[2]


def test_our_dlpack_structs_are_those_of_torchs_header():
    includes = [f"-I{ROOT / 'csrc' / 'came'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    source = Path(__file__).with_name("dlpack_layout.cpp")
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *includes, source], check=True)


def slot(**changes):
    param, layout = torch.zeros(6, 10), layout_of((6, 10), "last_two", torch.float32)
    held = Held(param, new_state(param, layout))
    return Slot(held, Format.of(param), layout, Settings(), 0)._replace(**changes)


@pytest.mark.parametrize(
    "grad",
    [
        torch.ones(10, 7),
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
def test_a_tensor_that_it_cannot_take_is_refused(grad):
    good = slot()
    with pytest.raises(ValueError, match="a gradient must be"):
        _cpu.Step([good], [0]).load([grad], [Numbers(1e-3)], 1)
    with pytest.raises(ValueError, match="weights must be"):
        _cpu.Step([slot(tensors=Held(grad, good.state))], [0])


def test_a_layout_that_does_not_fit_the_tensors_is_refused():
    layout = slot().layout
    for wrong in (layout._replace(rows=10, cols=6), layout._replace(state=layout.state[:3])):
        with pytest.raises(ValueError, match="state must be"):
            _cpu.Step([slot(layout=wrong)], [0])
    with pytest.raises(ValueError, match="must fit its shape"):
        _cpu.Step([slot(layout=layout._replace(rows=7))], [0])


def test_a_shard_needs_its_sums():
    with pytest.raises(ValueError, match="needs that matrix's sums"):
        _cpu.ShardedStep([slot(shard=Shard(12, 10, 120, {"norm": torch.zeros(2)}))], [0])
    with pytest.raises(ValueError, match="do not fit it: norm"):
        _cpu.ShardedStep([slot(shard=Shard(6, 10, 60, {"norm": torch.zeros(1)}))], [0])


def test_a_step_needs_its_inputs_and_runs_once():
    slots, grads = [slot(group=1)], [torch.ones(6, 10)]
    step = _cpu.Step(slots, [0])
    with pytest.raises(IndexError):
        step.load(grads, [Numbers(1e-3)], 1)
    with pytest.raises(ValueError, match="must be loaded"):
        step.run(0, 3)
    step.load(grads, 2 * [Numbers(1e-3)], 1)
    step.run(0, 3)
    with pytest.raises(ValueError, match="must be loaded"):
        step.run(0, 3)
