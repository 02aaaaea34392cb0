"""The classic kernels against scikit-learn on the same work, in float64.

Both sides go through their public entry point, input checks included, and each pair of results is
compared before it is timed.
"""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import KBinsDiscretizer
from threadpoolctl import threadpool_limits

from basalt_npu.core import from_sklearn, kernels
from harness import THREADS, Comparison, compare, interleave, table

ROUNDS = 7


def race(
    case: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
) -> Comparison:
    timings = interleave({"ours": ours, "scikit-learn": peer}, rounds=ROUNDS, warmup=1)
    return compare(case, timings, "scikit-learn")


def kmeans(rng: np.random.Generator) -> Comparison:
    X = rng.normal(size=(200_000, 32))
    start, rounds = X[:16].copy(), 20
    peer = KMeans(16, init=start, n_init=1, max_iter=rounds, tol=0)

    def ours() -> npt.NDArray[np.float64]:
        model = kernels.kmeans_fit(
            X, 16, init=start, max_iterations=rounds, tolerance=0, threads=THREADS
        )
        assert model.iterations == rounds
        return model.centers

    np.testing.assert_allclose(ours(), peer.fit(X).cluster_centers_, atol=1e-9)
    case = f"k-means, 200,000×32, 16 clusters, {rounds} iterations from one start"
    return race(case, ours, lambda: peer.fit(X))


def ridge(rng: np.random.Generator) -> Comparison:
    X = rng.normal(size=(200_000, 64))
    y = X @ rng.normal(size=64) + rng.normal(size=len(X))
    np.testing.assert_allclose(kernels.ridge_fit(X, y).weights, Ridge().fit(X, y).coef_, rtol=1e-9)
    return race(
        "Ridge, 200,000×64",
        lambda: kernels.ridge_fit(X, y, threads=THREADS),
        lambda: Ridge().fit(X, y),
    )


def naive_bayes(rng: np.random.Generator) -> Comparison:
    X = rng.normal(size=(500_000, 32))
    y = rng.integers(10, size=len(X))
    peer = GaussianNB(var_smoothing=1e-6)
    np.testing.assert_allclose(kernels.gaussian_nb_fit(X, y).variances, peer.fit(X, y).var_)
    return race(
        "Naive Bayes fit, 500,000×32, 10 classes",
        lambda: kernels.gaussian_nb_fit(X, y, threads=THREADS),
        lambda: peer.fit(X, y),
    )


def forest(rng: np.random.Generator, classify: bool) -> Comparison:
    X = rng.normal(size=(100_000, 32))
    y = X.sum(axis=1)
    kind = RandomForestClassifier if classify else RandomForestRegressor
    peer = kind(100, max_depth=10, max_features=2, n_jobs=THREADS, random_state=0)
    peer.fit(X[:10_000], y[:10_000] > 0 if classify else y[:10_000])
    model = from_sklearn(peer, hard_vote=True)
    each = np.mean([tree.predict(X[-2000:]) for tree in peer.estimators_], axis=0)
    np.testing.assert_allclose(model.predict(X[-2000:]), each > 0.5 if classify else each)
    return race(
        f"{'Voting' if classify else 'Prediction'}, 100 trees of depth 10, 100,000 rows",
        lambda: model.predict(X, threads=THREADS),
        lambda: peer.predict(X),
    )


def binning(rng: np.random.Generator) -> Comparison:
    X = rng.normal(size=(128_000, 32))
    peer = KBinsDiscretizer(
        64, encode="ordinal", quantile_method="averaged_inverted_cdf", subsample=None
    )
    np.testing.assert_array_equal(kernels.bin_features(X, 64).bins, peer.fit_transform(X))
    return race(
        "Quantile binning, 128,000×32, 64 bins",
        lambda: kernels.bin_features(X, 64, threads=THREADS),
        lambda: peer.fit_transform(X),
    )


def run() -> list[Comparison]:
    rng = np.random.default_rng(0)
    with threadpool_limits(THREADS):
        return [
            kmeans(rng),
            ridge(rng),
            naive_bayes(rng),
            forest(rng, classify=False),
            forest(rng, classify=True),
            binning(rng),
        ]


if __name__ == "__main__":
    print(table(run()))
