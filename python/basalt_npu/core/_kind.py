"""The model families that a ``.bsl`` file can hold, and what makes an object storable."""

import enum
from typing import Protocol, runtime_checkable

from basalt_sim.common import scalars

from ._errors import ModelFormatException
from ._stream import ModelWriter


class ModelKind(enum.IntEnum):
    """A model family. Its code is part of the file format, and never changes."""

    CNN = 1
    HISTOGRAM_BOOSTING = 2
    RANDOM_FOREST = 3
    KMEANS = 4
    PCA = 5
    GAUSSIAN_NAIVE_BAYES = 6
    LSTM = 7
    GRU = 8
    VANILLA_RNN = 9
    SELF_ATTENTION = 10
    SEQUENCE_NETWORK = 11
    STANDARD_SCALER = 12
    MIN_MAX_SCALER = 13
    ONE_HOT_ENCODER = 14
    LABEL_ENCODER = 15
    SIMPLE_IMPUTER = 16
    PIPELINE = 17
    SVC = 18
    KERNEL_RIDGE = 19
    KERNEL_PCA = 20
    GAUSSIAN_MIXTURE = 21
    ISOLATION_FOREST = 22
    KERNEL_DENSITY = 23
    SELECT_K_BEST = 24
    POLYNOMIAL_FEATURES = 25
    KBINS_DISCRETIZER = 26
    LINEAR_REGRESSION = 27
    LOGISTIC_REGRESSION = 28
    RIDGE = 29
    LASSO = 30
    LINEAR_SVM = 31
    DECISION_TREE = 32

    @property
    def code(self) -> int:
        """The number that stands for this kind in a file's header."""
        return self.value

    @classmethod
    def from_code(cls, code: int) -> "ModelKind":
        """The kind with this code; ``ModelFormatException`` if there is none."""
        try:
            return cls(scalars.integer("code", code))
        except ValueError:
            raise ModelFormatException(
                f"the model kind must be between 1 and {len(cls)}, got {code}"
            ) from None


@runtime_checkable
class Persistable(Protocol):
    """Whatever ``save_model`` can store: any object with these two members."""

    @property
    def kind(self) -> ModelKind:
        """The kind that the header names."""

    def write(self, writer: ModelWriter) -> None:
        """Append the payload. The header is ``save_model``'s job."""
