"""A float64 matrix, and the engine that multiplies two within a thread budget."""

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args
from ._blas import multiply, product_operands
from ._dense import Dense, filled, zeros

_PRINTED_ROWS = 8


class Matrix(Dense):
    """A mutable, row-major float64 matrix. ``np.asarray`` shares its memory.

    Args:
        rows: At least 1.
        columns: At least 1.
        data: The elements, flat or of shape (rows, columns). They are copied.

    Example:
        >>> m = Matrix.from_rows([[1, 2], [3, 4]])
        >>> m @ m.transpose()
        Matrix[2x2]
        [5.0, 11.0]
        [11.0, 25.0]
    """

    def __init__(self, rows: int, columns: int, data: npt.ArrayLike) -> None:
        self._array = filled(data, rows=rows, columns=columns)

    @classmethod
    def zeros(cls, rows: int, columns: int) -> "Matrix":
        """A matrix of zeros."""
        return cls._wrap(zeros(rows=rows, columns=columns))

    @classmethod
    def from_rows(cls, rows: npt.ArrayLike) -> "Matrix":
        """Copy rows of one length, or any array of two axes."""
        return cls._wrap(_args.matrix("rows", rows).copy())

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.shape[0]

    @property
    def columns(self) -> int:
        """The number of columns."""
        return self.shape[1]

    def index(self, row: int, column: int) -> int:
        """The place of an element in ``data``."""
        return self._offset((row, column))

    def get(self, row: int, column: int) -> float:
        """Read one element."""
        return self._array.item(self.index(row, column))

    def set(self, row: int, column: int, value: float) -> None:
        """Write one element."""
        self.data[self.index(row, column)] = scalars.number("value", value)

    def add_in_place(self, other: "Matrix") -> "Matrix":
        """Add a matrix of the same shape, and return this one."""
        if scalars.instance("other", other, Matrix).shape != self.shape:
            raise ValueError(f"other needs shape {self.shape}, got shape {other.shape}")
        self._array += other.numpy()
        return self

    def scale_in_place(self, scalar: float) -> "Matrix":
        """Multiply every element, and return this matrix."""
        self._array *= scalars.number("scalar", scalar)
        return self

    def mat_mul(self, other: "Matrix") -> "Matrix":
        """The product, on as many threads as NumPy's BLAS is set to. Also ``self @ other``."""
        return MatMul.common_pool().multiply(self, scalars.instance("other", other, Matrix))

    def __matmul__(self, other: "Matrix") -> "Matrix":
        return self.mat_mul(other) if isinstance(other, Matrix) else NotImplemented

    def transpose(self) -> "Matrix":
        """A transposed copy."""
        return self._wrap(self._array.T.copy())

    def copy_row(self, row: int, target: npt.ArrayLike, offset: int = 0) -> None:
        """Write one row into the flat float64 array ``target``, from ``offset`` on."""
        values = self._array[scalars.position("row", row, self.rows)]
        target = _args.writable("target", target)
        _args.require_vector("target", target)
        target[_args.window("target", target.size, offset, self.columns)] = values

    def __repr__(self) -> str:
        lines = [f"Matrix[{self.rows}x{self.columns}]"]
        lines += map(str, self._array[:_PRINTED_ROWS].tolist())
        if self.rows > _PRINTED_ROWS:
            lines.append("...")
        return "\n".join(lines)


class MatMul:
    """Multiplies matrices on NumPy's BLAS, with at most ``threads`` threads.

    Example:
        >>> with MatMul.create(2) as engine:
        ...     engine.multiply(Matrix.zeros(512, 256), Matrix.zeros(256, 128)).shape
        (512, 128)
    """

    def __init__(self, threads: int | None = None) -> None:
        self._threads = scalars.integer(
            "threads", _args.thread_count(None) if threads is None else threads, 1
        )
        self._common = False
        self._closed = False

    @classmethod
    def create(cls, threads: int | None = None) -> "MatMul":
        """An engine with a budget of its own; by default, a thread for each core."""
        return cls(threads)

    @classmethod
    def common_pool(cls) -> "MatMul":
        """An engine that leaves the BLAS as it is set, and that ``close`` does not affect."""
        engine = cls()
        engine._common = True
        return engine

    @property
    def threads(self) -> int:
        """The most threads that a product uses."""
        return self._threads

    @staticmethod
    def scalar(left: Matrix, right: Matrix) -> Matrix:
        """The reference product: each element is summed in index order, with no BLAS."""
        a, b = _operands(left, right)
        result = Matrix.zeros(left.rows, right.columns)
        product = result.numpy()
        for column, row in zip(a.T, b, strict=True):
            product += np.outer(column, row)
        return result

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        """The product, as a new matrix."""
        if self._closed:
            raise RuntimeError("this MatMul is closed")
        threads = None if self._common else self._threads
        a, b = _operands(left, right)
        result = Matrix.zeros(left.rows, right.columns)
        multiply(a, b, threads, out=result.numpy())
        return result

    def close(self) -> None:
        """Refuse further work. Closing twice is harmless."""
        self._closed = not self._common

    def __enter__(self) -> "MatMul":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _operands(left: Matrix, right: Matrix) -> tuple[_args.Floats, _args.Floats]:
    scalars.instance("left", left, Matrix)
    scalars.instance("right", right, Matrix)
    return product_operands(left, right, names=("left", "right"))
