import numpy as np
import numpy.typing as npt

_Floats = npt.NDArray[np.float64]
_Ints = npt.NDArray[np.int32]
_Indices = npt.NDArray[np.int64]
_Bytes = npt.NDArray[np.uint8]

VERSION: int

def lanes() -> int: ...
def kmeans_assign(x: _Floats, centers: _Floats, threads: int, /) -> tuple[_Ints, _Floats]: ...
def kmeans_seed(x: _Floats, clusters: int, seed: int, threads: int, /) -> _Indices: ...
def kmeans_lloyd(
    x: _Floats, start: _Floats, max_iterations: int, tolerance: float, threads: int, /
) -> tuple[_Floats, float, int]: ...
def ridge_fit(
    x: _Floats, y: _Floats, alpha: float, fit_intercept: bool, threads: int, /
) -> _Floats: ...
def class_moments(
    x: _Floats, labels: _Ints, classes: int, threads: int, /
) -> tuple[_Floats, _Floats, _Indices]: ...
def bin_features(
    x: _Floats, max_bins: int, split_ties: bool, threads: int, /
) -> tuple[_Bytes, list[_Floats]]: ...
def histogram(
    bins: _Bytes,
    gradients: _Floats,
    hessians: _Floats,
    samples: _Indices,
    features: _Indices,
    max_bins: int,
    threads: int,
    /,
) -> _Floats: ...

class Forest:
    def __init__(
        self,
        feature: _Ints,
        threshold: _Floats,
        left: _Ints,
        right: _Ints,
        value: _Floats,
        offsets: _Indices,
        /,
    ) -> None: ...
    def columns(self) -> int: ...
    def values(self) -> _Floats: ...
    def predict(self, x: _Floats, base: _Floats, scale: float, threads: int, /) -> _Floats: ...
    def vote(self, x: _Floats, node_classes: _Ints, classes: int, threads: int, /) -> _Floats: ...
