"""Without Triton, or with kernels that are wrong, one warning says why and torch takes over."""

import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from basalt_npu import CAME
from basalt_npu.optim import engines
from basalt_npu.optim.engines import _step_arrays
from basalt_npu.optim.engines.triton import _self_check
from basalt_npu.optim.engines.triton._engine import CheckedEngine
from support.came_cases import assert_identical, snapshot, train, weights
from support.engines import on_its_device
from support.slots import slot_of

SHAPES = [(5,), (6,), (20, 20)]


@pytest.fixture
def new_engine(monkeypatch):
    """An engine that has checked nothing yet, and may decline."""
    engine, load = CheckedEngine(), engines.load
    if reason := engine.unavailable_reason():
        pytest.skip(reason)
    monkeypatch.setattr(engines, "load", lambda name: engine if name == "triton" else load(name))
    with on_its_device("triton"):
        yield engine


def assert_torch_takes_over(reason):
    with pytest.warns(UserWarning, match=f"torch engine takes over. .*{reason}") as caught:
        optimizer = train(CAME(weights(SHAPES), 1e-3, backend="triton"), 2)
    assert len(caught) == 1
    assert all(row.engine == "torch" and reason in row.reason for row in optimizer.explain())
    want = train(CAME(weights(SHAPES), 1e-3, backend="torch"), 2)
    assert_identical(snapshot(optimizer), snapshot(want))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(CAME(weights(SHAPES), 1e-3, backend="triton"), 1)


def test_a_wrong_result_is_caught(new_engine, monkeypatch):
    row_of = _step_arrays.row_of
    monkeypatch.setattr(_step_arrays, "row_of", lambda n: row_of(n._replace(beta1=n.beta1 * 1.001)))
    assert_torch_takes_over("self-check step-vectors-float32-float32 differs")


def test_a_kernel_that_does_not_build_is_caught(new_engine):
    from basalt_npu.optim.engines.triton.kernels import launcher

    with mock.patch.object(launcher, "starter", side_effect=OSError("no C compiler")):
        assert_torch_takes_over("OSError: no C compiler")


def test_the_interpreter_is_never_given_a_devices_addresses_nor_a_device_the_hosts(new_engine):
    from basalt_npu.optim.engines.triton.kernels import launcher

    with mock.patch.object(launcher, "IS_INTERPRETED", not launcher.IS_INTERPRETED):
        assert_torch_takes_over("its kernels cannot reach tensors on")


def test_each_variant_is_checked_once_and_only_if_it_is_needed(new_engine):
    with mock.patch.object(_self_check, "check") as check:
        for shapes in ([(5,), (7,)], [(9,)], [(9,), (4, 3, 3)]):
            CAME(weights(shapes), 1e-3, backend="triton").explain()
    assert [call.args[2].kind.value for call in check.call_args_list] == ["vectors", "filters"]


def test_a_shard_of_filters_is_checked_for_both_ways_to_step_it(new_engine):
    shard = slot_of(torch.zeros(2, 3), whole=(4, 3))
    with mock.patch.object(_self_check, "check") as check:
        new_engine.declines(shard._replace(shard=shard.shard._replace(sums={})))
    assert [call.args[2].kind.value for call in check.call_args_list] == ["filters", "matrices"]


def test_a_lack_of_memory_is_not_held_against_the_kernels(new_engine):
    optimizer = CAME(weights([(5,)]), 1e-3, backend="triton")
    with mock.patch.object(_self_check, "check", side_effect=[torch.OutOfMemoryError, None]):
        with pytest.raises(torch.OutOfMemoryError):
            train(optimizer, 1)
        assert optimizer.explain()[0].engine == "triton"


WITHOUT_TRITON = """
import os, sys, warnings
os.environ["TRITON_INTERPRET"] = "1"
sys.modules["triton"] = None
import torch
from basalt_npu import CAME

def engine_of(backend):
    param = torch.zeros(3, 3, requires_grad=True)
    optimizer, param.grad = CAME([param], 1e-3, backend=backend), torch.ones(3, 3)
    optimizer.step()
    assert param.all()
    return optimizer.explain()[0].engine

assert engine_of("auto") == "cpu"
assert not [name for name in sys.modules if "engines.triton" in name]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert engine_of("triton") == engine_of("triton") == "torch"
assert [str(each.message).endswith("Triton is not installed") for each in caught] == [True], caught
"""


def test_triton_is_optional():
    subprocess.run([sys.executable, "-c", WITHOUT_TRITON], check=True)
