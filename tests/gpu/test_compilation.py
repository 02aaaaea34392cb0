"""The kernels compile for real GPUs, without one, into the code that the design counts on."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from basalt_npu.optim.engines.triton._cuts import MATRIX_TILES, THREADS, VECTOR_TILE

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
TARGETS = ["sm_80", "sm_90", "gfx942"]


def compiled(folder, **request):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(folder)}
    env.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-m", "support.triton_compiler", json.dumps(request)]
    return json.loads(subprocess.check_output(command, env=env))


def check(name, entry, tiles):
    target, formats = name.split()
    weight, momentum = (BYTES[each] for each in formats.split("-"))
    kernels = entry["kernels"]
    assert len(kernels) == 11
    assert entry["later_compilations"] == 0
    assert not any(facts["atomics"] for facts in kernels.values())

    # For each sweep, the bytes of a weight that its code loads and stores, and its tiles' weights.
    in_matrices, in_vectors = sum(rows * cols for rows, cols in tiles), VECTOR_TILE
    of_vectors = 4 if momentum == 1 else momentum
    for kernel, loaded, stored, size in (
        ("matrix_norm", weight, 0, in_matrices),
        ("matrix_momentum", 2 * weight + momentum, momentum, in_matrices),
        ("matrix_parameter", weight + momentum, weight, in_matrices),
        ("vector_norm", weight + 4, 0, in_vectors),
        ("vector_step", 2 * weight + of_vectors + 4, weight + of_vectors + 4, in_vectors),
    ):
        facts = kernels[kernel]
        assert 16 * THREADS * facts["wide_loads"] >= loaded * size, (name, kernel, facts)
        assert 16 * THREADS * facts["wide_stores"] >= stored * size, (name, kernel, facts)

    # A multiprocessor must hold three blocks, and what is spilled must stay in its first cache.
    most_registers, most_stack = (256, 1024) if target == "gfx942" else (168, 512)
    for kernel, facts in kernels.items():
        assert facts["registers"] <= most_registers, (name, kernel, facts)
        assert facts["stack"] <= most_stack, (name, kernel, facts)


def test_one_tile_of_each_kind_for_each_target(tmp_path):
    report = compiled(tmp_path, targets=TARGETS, formats=[["bfloat16", "int8"]], widths=[4, 256])
    assert len(report) == len(TARGETS)
    for name, entry in report.items():
        check(name, entry, [tile for tile in MATRIX_TILES if tile[1] == 256])


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "weights", "momentum"),
    [
        ("sm_90", "float32", "float32"),
        ("sm_90", "bfloat16", "int8"),
        ("sm_80", "float16", "bfloat16"),
        ("gfx942", "bfloat16", "float32"),
    ],
)
def test_all_tiles(tmp_path, target, weights, momentum):
    """With ``pytest -s``, this shows the registers and the seconds that compiling takes."""
    formats = [weights, momentum]
    ((name, entry),) = compiled(tmp_path, targets=[target], formats=[formats]).items()
    print(name, entry)
    check(name, entry, MATRIX_TILES)
