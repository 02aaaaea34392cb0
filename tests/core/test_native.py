"""What holds for all kernels, and the checks that the extension makes for itself."""

import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from basalt_npu.core import Matrix, _native, kernels
from support.core_models import A, B, joined
from support.host import INSTRUCTION_SETS, host

# Large enough for every kernel to cut it into several parts.
X = np.random.default_rng(0).normal(size=(20_001, 13))


def run_everything(threads):
    y = X[:, 0] * X[:, 1]
    clusters = kernels.kmeans_fit(X, 11, max_iterations=3, threads=threads)
    bayes = kernels.gaussian_nb_fit(X, y > 0, threads=threads)
    bins = kernels.bin_features(X, threads=threads).bins
    wide = X.ravel()[: 600 * 400].reshape(600, 400)
    return [
        clusters.centers,
        clusters.inertia,
        *kernels.kmeans_assign(X, X[:5], threads=threads),
        kernels.ridge_fit(X, y, threads=threads).weights,
        kernels.ridge_fit(wide, y[:600], threads=threads).weights,
        kernels.ridge_fit(X + 1e9 * X[:, :1], y, threads=threads).weights,  # By QR.
        bayes.means,
        bayes.variances,
        bins,
        *kernels.histogram_accumulate(y, y * y, bins, max_bins=64, threads=threads),
        kernels.forest_predict(X, joined(A, B, A), scale=0.1, threads=threads),
        kernels.forest_vote(X, joined(A, B, A), [-1, 7], threads=threads),
    ]


@pytest.fixture(scope="module")
def serial():
    return run_everything(1)


@pytest.mark.parametrize("threads", [-1, 2, 3])
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_results_depend_on_neither_threads_nor_instruction_set(serial, instruction_set, threads):
    with host(isa=instruction_set):
        for got, expected in zip(run_everything(threads), serial, strict=True):
            assert_array_equal(got, expected)


def test_any_layout_and_real_dtype_gives_the_same_result():
    plain = np.arange(12.0).reshape(4, 3) ** 2
    unaligned = np.frombuffer(b"\0" + plain.tobytes(), offset=1).reshape(4, 3)
    expected = kernels.ridge_fit(plain, [1, 2, 4, 3]).weights
    for data in (
        np.asfortranarray(plain),
        plain.repeat(2, axis=1)[:, ::2],
        plain.astype(">f4"),
        plain.astype(np.uint8),
        unaligned,
        plain.tolist(),
        Matrix.from_rows(plain),
        torch.from_numpy(plain),
    ):
        assert_array_equal(kernels.ridge_fit(data, [1, 2, 4, 3]).weights, expected)


def test_a_long_fit_releases_the_gil_and_can_be_interrupted():
    def interrupt(*_):
        raise InterruptedError

    # Seeding this many centres takes many seconds, and the timer's thread needs the GIL to fire.
    data = np.tile(X, (5, 1))
    previous = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1])
    chosen = []
    try:
        timer.start()
        with pytest.raises(InterruptedError):
            # Handlers cannot run between the return and `extend`, since both are native code.
            chosen.extend(map(_native.kmeans_seed, [data], [20_000], [0], [1]))
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
    assert not chosen


def test_the_library_reports_itself():
    assert (kernels.available(), kernels.load_error(), kernels.version()) == (True, "", 1)
    assert Path(kernels.library_path()).is_file()


ONE, TWO, SQUARE = np.ones(1), np.ones(2), np.ones((2, 2))
FOREST = joined(A, B).walker.forest


@pytest.mark.parametrize(
    "call",
    [
        lambda: _native.kmeans_assign(SQUARE, np.ones((2, 3)), 1),
        lambda: _native.kmeans_assign(SQUARE, np.ones((0, 2)), 1),
        lambda: _native.kmeans_assign(TWO, SQUARE, 1),
        lambda: _native.kmeans_seed(SQUARE, 3, 0, 1),
        lambda: _native.kmeans_lloyd(SQUARE, np.ones((1, 1)), 1, 0, 1),
        lambda: _native.ridge_fit(SQUARE, ONE, 1, True, 1),
        lambda: _native.class_moments(SQUARE, np.int32([0]), 1, 1),
        lambda: _native.class_moments(SQUARE, np.int32([0, 2]), 2, 1),
        lambda: _native.class_moments(SQUARE, np.int32([0, 0]), -1, 1),
        lambda: _native.bin_features(SQUARE[:1], 4, False, 1),
        lambda: _native.bin_features(SQUARE, 256, False, 1),
        lambda: _native.histogram(np.uint8(SQUARE), TWO, ONE, [1], [0], 2, 1),
        lambda: _native.histogram(np.uint8(SQUARE), TWO, TWO, [1], [0], -1, 1),
        lambda: _native.Forest(*A[:4], ONE, [0, 3]),
        lambda: _native.Forest(*A, [0, 4]),
        lambda: _native.Forest(*A, [0]),
        lambda: FOREST.predict(np.ones((2, 1)), TWO, 1, 1),
        lambda: FOREST.predict(SQUARE, ONE, 1, 1),
        lambda: FOREST.vote(SQUARE, np.int32([0]), 1, 1),
        lambda: FOREST.vote(SQUARE, np.zeros(6, np.int32), 2**62, 1),
    ],
)
def test_the_extension_trusts_no_shape_or_index(call):
    with pytest.raises((ValueError, IndexError)):
        call()


def test_the_extension_stays_in_bounds_on_nan():
    data = np.where(X[:999] > 1, np.nan, X[:999])
    assert 0 <= _native.kmeans_assign(data, data[:9], 1)[0].max() < 9
    assert _native.kmeans_seed(data, 9, 0, 1).max() < 999
    assert _native.bin_features(data, 16, True, 1)[0].max() < 16
    assert set(FOREST.predict(data, np.zeros(999), 1, 1)) <= {-2, 6, 14}
