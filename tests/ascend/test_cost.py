"""What the kernel costs, in the emulator's counts and estimates."""

import numpy as np
import pytest

from basalt_sim import _emulator, emulator
from support.ascend import describe
from support.operator_cases import BF16, DTYPE_COMBINATIONS, F32, dtype_id, make_inputs


def count(inputs):
    return emulator.Stats(**_emulator.count(inputs, 64, 253952, trace=True))


@pytest.mark.parametrize("dtypes", DTYPE_COMBINATIONS, ids=dtype_id)
def test_a_square_matrix_moves_little_more_than_it_must_in_few_copies(dtypes):
    param, m, factor = (dtype.itemsize for dtype in dtypes)
    stats = count(describe(4096, 4096, dtypes))
    written = 4096 * 4096 * param + 2 * 4096 * factor
    least = 2 * written + 4096 * 4096 * m + 2 * 4096 * 4 + 4 * 4
    assert stats.gm_bytes_written == written
    assert least <= stats.gm_bytes_read + stats.gm_bytes_written <= 1.05 * least
    assert stats.copies <= 16_000
    assert stats.cores_used == 64


@pytest.mark.parametrize("dtypes", DTYPE_COMBINATIONS[::4], ids=dtype_id)
@pytest.mark.parametrize("shape", [(16, 65536), (65536, 16)])
def test_wide_and_tall_shapes_fill_the_cores(shape, dtypes):
    assert count(describe(*shape, dtypes)).cores_used >= 48


def test_counts_without_data_are_those_of_a_real_run():
    dtypes = (BF16, F32, F32)
    assert (
        count(describe(1300, 2100, dtypes))
        == emulator.run(**make_inputs((1300, 2100), dtypes)).stats
    )


def test_counts_of_one_tile_add_up_by_hand():
    stats = emulator.run(
        **make_inputs((3, 5), sum_r=True) | {"global_shape": np.int64([3, 5])}
    ).stats
    assert stats.gm_bytes_read == 4 * (2 * 15 + 2 * 3 + 2 * 5 + 5) + 16
    assert stats.gm_bytes_written == 4 * (15 + 3 + 5)
    assert (stats.copies, stats.cores_used) == (12 + 3, 1)


def test_narrow_rows_take_no_vector_call_each():
    assert count(describe(65536, 16, sum_r=("float32", [1]))).vector_calls < 65536 / 8


def test_every_field_of_the_stats_is_part_of_the_tuple():
    stats = emulator.run(**make_inputs((3, 5))).stats
    assert stats._replace(copies=0).estimated_seconds == stats._asdict()["estimated_seconds"]
    assert stats._replace(launches=2) != stats
    assert stats.launches == 1
    assert 0 < stats.vector_seconds < stats.core_seconds < stats.estimated_seconds
