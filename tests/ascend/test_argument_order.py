"""Arguments travel by position from layer to layer, so all layers must have one order."""

import re

import pytest
import torch

import basalt_npu  # noqa: F401
from basalt_sim import _emulator
from support.ascend import ROOT

REQUIRED = [
    "param_in", "m", "r_in", "c_in", "weight_decay", "lr", "beta3",
    "sum_u_r", "sum_u_c", "sum_u_rc",
]  # fmt: skip
OPTIONAL = ["sum_r", "global_shape"]
INPUTS = REQUIRED + OPTIONAL
OUTPUTS = ["param_out", "r_out", "c_out"]


def listed(path, opening):
    """The last word of each comma-separated item that follows `opening`, up to its bracket."""
    text = (ROOT / path).read_text()
    items = re.split(r"[)}]", text[text.index(opening) + len(opening) :], maxsplit=1)[0]
    return [re.findall(r"\w+", item)[-1] for item in items.split(",")]


def test_opdef():
    op = _emulator.definition()
    assert [entry[:2] for entry in op["inputs"]] == [(name, name in OPTIONAL) for name in INPUTS]
    assert [entry[:2] for entry in op["outputs"]] == [(name, False) for name in OUTPUTS]


def test_proto_has_the_opdefs_order_and_dtypes():
    names = {"DT_FLOAT": "float32", "DT_FLOAT16": "float16", "DT_BF16": "bfloat16"}
    names["DT_INT64"] = "int64"
    text = (ROOT / "op_host/apply_came_part4_proto.h").read_text()
    proto = [
        (kind, name, {names[dtype] for dtype in dtypes.split(", ")})
        for kind, name, dtypes in re.findall(r"\.(\w+)\((\w+), TensorType\(\{(.*)\}\)\)", text)
    ]
    op = _emulator.definition()
    assert proto == [
        ("OPTIONAL_INPUT" if optional else kind, name, set(dtypes))
        for kind, entries in (("INPUT", op["inputs"]), ("OUTPUT", op["outputs"]))
        for name, optional, dtypes in entries
    ]


def test_kernel_entry():
    entry = listed("op_kernel/apply_came_part4.cpp", "void apply_came_part4(")
    assert entry == [*INPUTS, *OUTPUTS, "workspace", "tiling"]


def test_binding_and_its_aclnn_call():
    assert listed("csrc/npu/operator_binding.cpp", "RunPackage(") == INPUTS
    assert listed("csrc/npu/operator_binding.cpp", "(aclnnApplyCamePart4,") == INPUTS + OUTPUTS


@pytest.mark.parametrize("op", ["apply_came_part4", "apply_came_part4_"])
def test_torch_schema(op):
    arguments = getattr(torch.ops.basalt_npu, op).default._schema.arguments
    assert [(a.name, str(a.type)) for a in arguments] == [
        (name, "Optional[Tensor]" if name in OPTIONAL else "Tensor") for name in INPUTS
    ]
