"""The OpDef, the inference functions and the tiling adapter, on stand-ins for GE's contexts."""

import subprocess

import numpy as np
import pytest

from basalt_sim import _emulator, apply_came_part4
from basalt_sim.contract import Operands
from support.ascend import CXX, ROOT, describe
from support.invalid_inputs import INVALID_INPUTS
from support.operator_cases import DTYPE_COMBINATIONS, OUTPUTS, dtype_id

SCALAR, PAIR = ("float32", [1]), ("int64", [2])


def tile(inputs, outputs=None, cores=64, **device):
    return _emulator.tile(inputs, outputs or _emulator.infer(inputs), cores, 253952, **device)


def specs(inputs):
    arrays = {
        name: np.float32([value]) if isinstance(value, float) else np.asarray(value)
        for name, value in inputs.items()
    }
    return Operands(**{name: (a.dtype.name, a.shape) for name, a in arrays.items()})


@pytest.mark.parametrize("case", INVALID_INPUTS, ids=lambda case: case.id)
def test_tiling_and_python_refuse_the_same_inputs(case):
    with pytest.raises(case.error, match=rf": {case.argument} .*got"):
        apply_came_part4(**case.inputs())
    with pytest.raises(ValueError, match=rf"^GRAPH_FAILED: .*: {case.argument} must .*, got "):
        tile(specs(case.inputs()))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (describe(4, 6, r_in=("float32", [6])), r"r_in must have shape \(4,\), .*got shape \(6,\)"),
        (describe(4, 6, lr=("float64", [1])), "lr must be float32, got another dtype"),
        (describe(4, 6, global_shape=("int32", [2])), "global_shape must be int64"),
        (describe(4, 6, sum_u_c=None), "sum_u_c is required"),
        (describe(-1, 6), r"param_in must have known sizes, got shape \(-1, 6\)"),
        (describe(1, 2**38 + 1), r"at most 2\^38 columns"),
        (describe(2**62, 8), r"2\^60 elements"),
    ],
)
def test_tiling_says_what_it_expected(inputs, message):
    with pytest.raises(ValueError, match=f"^GRAPH_FAILED: .*{message}"):
        tile(inputs)


@pytest.mark.parametrize("sum_r", [None, SCALAR])
@pytest.mark.parametrize("shape", [(4, 6), (5, 5), (1, 6), (4, 1)])
def test_tiling_recognises_the_order_of_canns_older_proto(shape, sum_r):
    x = describe(*shape, global_shape=PAIR)
    older = [*x[:7], sum_r, x.sum_u_r, x.sum_u_c, x.sum_u_rc, x.global_shape]
    with pytest.raises(ValueError, match=r"GRAPH_FAILED: .*older proto, with sum_r at index 7"):
        tile(older)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("wrong", ["dtype", "shape"])
def test_tiling_checks_the_outputs_that_an_aclnn_caller_brings(index, wrong):
    inputs = describe(4, 6)
    outputs = _emulator.infer(inputs)
    outputs[index] = ("float16", outputs[index][1]) if wrong == "dtype" else ("float32", [3])
    with pytest.raises(ValueError, match=f"{OUTPUTS[index]} must"):
        tile(inputs, outputs)


@pytest.mark.parametrize("sum_r", [None, SCALAR, ("float32", [])])
@pytest.mark.parametrize("global_shape", [None, PAIR])
def test_an_absent_input_does_not_shift_the_next(sum_r, global_shape):
    assert tile(describe(4, 6, sum_r=sum_r, global_shape=global_shape)) == tile(describe(4, 6))
    with pytest.raises(ValueError, match="global_shape must"):
        tile(describe(4, 6, sum_r=sum_r, global_shape=SCALAR))


@pytest.mark.parametrize("shape", [(0, 6), (4, 0), (0, 0), (1, 1), (2**22, 2**38), (2**60, 1)])
def test_extreme_shapes_are_tiled(shape):
    tiling = tile(describe(*shape))
    assert tiling["cores"] == (64 if shape[0] > 4 else 1)
    assert tiling["workspace_bytes"] == 0


def test_tiling_refuses_another_soc_and_a_device_without_cores():
    with pytest.raises(ValueError, match=r"GRAPH_FAILED: .*no Ascend 950"):
        tile(describe(4, 6), ascend950=False)
    with pytest.raises(ValueError, match=r"GRAPH_FAILED: .*must have a vector core"):
        tile(describe(4, 6), cores=0)


@pytest.mark.parametrize("dtypes", DTYPE_COMBINATIONS, ids=dtype_id)
def test_each_output_is_like_its_input(dtypes):
    rows, cols = [(4, 6), (-1, 6), (-1, -1), (0, 3)][DTYPE_COMBINATIONS.index(dtypes) % 4]
    param, _, factor = map(str, dtypes)
    outputs = _emulator.infer(describe(rows, cols, dtypes, global_shape=PAIR))
    assert outputs == [(param, [rows, cols]), (factor, [rows]), (factor, [cols])]


def test_an_unknown_rank_passes_through_inference():
    unknown = ("float32", [-2])
    assert _emulator.infer([unknown] * 10 + [None, None]) == [unknown] * 3


def test_inference_fails_without_a_required_input():
    with pytest.raises(ValueError, match=r"GRAPH_FAILED: .*required"):
        _emulator.infer(describe(4, 6, r_in=None))


def test_the_definition_lists_each_dtype_combination_once_for_the_950():
    op = _emulator.definition()
    assert (op["type"], op["socs"]) == ("ApplyCamePart4", ["ascend950"])
    columns = list(zip(*(dtypes for *_, dtypes in op["inputs"] + op["outputs"]), strict=True))
    assert sorted(columns) == sorted(
        (param, m, factor, factor, *["float32"] * 7, "int64", param, factor, factor)
        for param, m, factor in (map(str, dtypes) for dtypes in DTYPE_COMBINATIONS)
    )


def test_a_mixed_precision_graph_may_not_run_the_operator_in_half():
    assert _emulator.definition()["precision_reduce"] is False


def test_the_pure_host_code_is_cpp11_as_cann_compiles_it():
    sources = [ROOT / "op_host" / f"apply_came_part4_{name}.cpp" for name in ("check", "tiling")]
    subprocess.run([CXX, "-std=c++11", "-pedantic-errors", "-fsyntax-only", *sources], check=True)
