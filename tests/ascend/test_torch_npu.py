"""The Python side of the NPU route, with stand-ins for torch_npu, torchair and the binding."""

import importlib
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import basalt_npu
from basalt_npu._npu import binding
from basalt_npu.ops.backends import npu
from basalt_npu.ops.backends.convert import all_tensors, to_array, to_tensor
from basalt_sim import apply_came_part4
from basalt_sim.contract import ARRAYS, Operands
from support.host import tensors
from support.operator_cases import BF16, F16, F32, assert_same_bits, dtype_id, make_inputs

A950, A2, A3 = "Ascend950PR_9579", "Ascend910B3", "Ascend910_9391"
# From the built-in operator's proto.
BUILTIN_ORDER = [
    "param", "m", "r", "c", "weight_decay", "lr", "beta3",
    "sum_r", "sum_u_r", "sum_u_c", "sum_u_rc", "global_shape",
]  # fmt: skip
SPEC_NAMES = {"param": "param_in", "r": "r_in", "c": "c_in"}


def simulate(x):
    assert all(t is None or (t.is_contiguous() and not t.is_neg()) for t in x)
    outputs = apply_came_part4(*(None if t is None else to_array(t) for t in x))
    return tuple(map(to_tensor, outputs))


def run_builtin(inputs, *outputs):
    named = dict(zip(BUILTIN_ORDER, inputs, strict=True))
    assert len({named[name].dtype for name in ("param", "m", "r", "c")}) == 1
    results = simulate(Operands(**{SPEC_NAMES.get(name, name): t for name, t in named.items()}))
    for name, output, result in zip(SPEC_NAMES, outputs, results, strict=True):
        assert output is named[name]
        output.copy_(result)


@pytest.fixture(autouse=True)
def simulated_binding(monkeypatch):
    ops = SimpleNamespace(run_package=lambda *x: simulate(x), run_builtin=run_builtin)
    monkeypatch.setattr(binding, "load", {"operator_binding": ops}.get)


def install_package(vendor):
    (vendor / "op_api/lib").mkdir(parents=True)
    (vendor / "op_api/lib/libcust_opapi.so").touch()


def reason():
    return npu._unavailable_reason.__wrapped__()


@pytest.mark.parametrize("soc", ["Ascend910B", "Ascend910A", "Ascend310P3", "Ascend350_3550"])
def test_a_soc_without_the_operator_is_named(machine, soc):
    machine.soc = soc
    assert reason() == f"basalt-npu needs an Ascend 950, Atlas A2 or Atlas A3, got {soc}"


def test_a2_and_a3_need_a_device_and_no_package(machine):
    for soc in (A2, A3):
        machine.soc = soc
        assert reason() is None
    machine.devices = 0
    assert reason() == "torch_npu finds no device"


@pytest.mark.parametrize("variable", ["ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH"])
def test_the_950_needs_the_vendor_package(machine, monkeypatch, tmp_path, variable):
    vendor = tmp_path / "vendors/basalt_npu"
    monkeypatch.setenv(variable, f"/other:{vendor}" if "CUSTOM" in variable else str(tmp_path))
    assert "./build.sh package" in reason()
    install_package(vendor)
    assert reason() is None


def test_a_package_that_another_user_installed_names_the_option(machine, monkeypatch, tmp_path):
    install_package(tmp_path / "vendors/basalt_npu")
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    user = os.geteuid()
    (tmp_path / "vendors").chmod(0)
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        found = reason()
    finally:
        os.seteuid(user)
        (tmp_path / "vendors").chmod(0o750)
    assert f"no permission to read {tmp_path}/vendors/basalt_npu" in found
    assert "--install-for-all" in found


def test_a_package_below_the_custom_path_is_pointed_at(machine, monkeypatch, tmp_path):
    install_package(tmp_path / "vendors/basalt_npu")
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", f"{tmp_path}:")
    assert f"add {tmp_path}/vendors/basalt_npu itself" in reason()


def test_without_torch_npu_nothing_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr(importlib, "import_module", pytest.fail)
    assert reason() == "torch_npu is not installed"
    npu.register_converter()


@pytest.mark.parametrize("soc", [A950, A2])
@pytest.mark.parametrize("dtypes", [(F32,) * 3, (F16,) * 3, (BF16, F32, F32)], ids=dtype_id)
@pytest.mark.parametrize(("sum_r", "global_shape"), [(True, False), (False, True)])
def test_eager_calls_reach_either_operator_in_its_order(machine, soc, dtypes, sum_r, global_shape):
    machine.soc = soc
    inputs = make_inputs((5, 7), dtypes, sum_r=sum_r, global_shape=global_shape)
    want = apply_came_part4(**inputs)
    x = all_tensors(Operands(**inputs | {name: to_tensor(inputs[name]) for name in ARRAYS}))
    x = x._replace(m=x.m.T.contiguous().T, lr=torch._neg_view(-x.lr), c_in=torch._neg_view(-x.c_in))
    for _ in range(2):  # The second call would show inputs that the first has changed.
        assert_same_bits([to_array(output) for output in npu.NpuBackend().compute(x)], want)


class Node(NamedTuple):
    text: str
    dtype: str | None = None


@pytest.fixture
def unloaded_torchair(machine, monkeypatch):
    """torchair as torch_npu leaves it. Its `load()` does what the first real import does."""
    torchair = ModuleType("torchair")
    torchair.converters, torchair.nodes = {}, []

    def custom_op(op_type, *, inputs, outputs):
        torchair.nodes.append((op_type, [(k, v and v.text) for k, v in inputs.items()]))
        return tuple(map(Node, outputs))

    torchair.register_fx_node_ge_converter = lambda op: (
        lambda converter: torchair.converters.setdefault(op, converter)
    )
    torchair.ge = SimpleNamespace(
        custom_op=custom_op,
        Clone=lambda x: Node(f"clone({x.text})"),
        Cast=lambda x, *, dst_type: Node(f"{dst_type}({x.text})"),
        DataType=SimpleNamespace(DT_FLOAT="f32"),
    )
    monkeypatch.setitem(sys.modules, "torchair", torchair)
    torchair.load = lambda: monkeypatch.setitem(sys.modules, "torchair.ge", torchair.ge)
    yield torchair
    sys.modules.pop("basalt_npu.ops.backends.npu.converter", None)


@pytest.fixture
def torchair(unloaded_torchair):
    unloaded_torchair.load()
    npu.register_converter()
    return unloaded_torchair


@pytest.mark.parametrize("function", [basalt_npu.apply_came_part4, basalt_npu.apply_came_part4_])
def test_the_converters_are_there_when_torchair_lowers_a_graph(unloaded_torchair, function):
    seen = []

    def lower(graph, _):
        seen.append(len(unloaded_torchair.converters))
        return graph

    def backend(graph, inputs):  # Like torch_npu's, it loads torchair after dynamo has traced.
        seen.append(len(unloaded_torchair.converters))
        unloaded_torchair.load()
        return aot_autograd(fw_compiler=lower)(graph, inputs)

    torch.compile(lambda x: function(**x), backend=backend)(tensors(make_inputs((3, 4))))
    assert seen == [0, 2]


def convert(torchair, dtypes=None, **optional):
    nodes = [Node(name, (dtypes or {}).get(name, "f32")) for name in Operands._fields[:10]]
    converter = torchair.converters[torch.ops.basalt_npu.apply_came_part4.default]
    results = converter(*nodes, **optional, meta_outputs=None)
    ((op_type, inputs),) = torchair.nodes
    assert op_type == "ApplyCamePart4"
    return inputs, [result.text for result in results]


@pytest.mark.parametrize("given", ["sum_r", "global_shape"])
def test_the_converter_keeps_a_place_for_an_absent_input_on_the_950(torchair, given):
    inputs, outputs = convert(torchair, **{given: Node(given)})
    absent = {"sum_r", "global_shape"} - {given}
    assert inputs == [(name, None if name in absent else name) for name in Operands._fields]
    assert outputs == ["param_out", "r_out", "c_out"]


def test_the_converter_gives_the_builtin_its_order_and_copies(machine, torchair):
    machine.soc = A3
    inputs, outputs = convert(torchair, global_shape=Node("global_shape"))
    special = {name: f"clone({source})" for name, source in SPEC_NAMES.items()} | {"sum_r": None}
    assert inputs == [(name, special.get(name, name)) for name in BUILTIN_ORDER]
    assert outputs == ["param", "r", "c"]


def test_the_converter_widens_a_mixed_call_for_the_builtin(machine, torchair):
    machine.soc = A2
    inputs, outputs = convert(torchair, {"param_in": "bf16"})
    assert [text for _, text in inputs[:4]] == ["f32(param_in)", "m", "clone(r_in)", "clone(c_in)"]
    assert outputs == ["bf16(param)", "r", "c"]


def test_the_in_place_op_is_refused_in_graph_mode(torchair):
    with pytest.raises(RuntimeError, match="cannot update in place"):
        torchair.converters[torch.ops.basalt_npu.apply_came_part4_.default]()


def test_a_broken_torchair_only_warns(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchair", None)
    monkeypatch.setitem(sys.modules, "torchair.ge", ModuleType("torchair.ge"))
    with pytest.warns(UserWarning, match="cannot serve torchair's graph mode"):
        npu.register_converter()
