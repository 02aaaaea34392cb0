"""Matrices, classic machine-learning kernels and the ``.bsl`` model file."""

from . import kernels, models
from ._container import load_model, peek_kind, save_model
from ._dispatch import register_reader
from ._errors import ModelFormatException
from ._kind import ModelKind, Persistable
from ._kmeans import KMeans
from ._layout import BC, BCHW, BHW, BSF, Layout
from ._matrix import MatMul, Matrix
from ._naive_bayes import GaussianNaiveBayes
from ._opaque import OpaqueModel
from ._ridge import Ridge
from ._sklearn import from_sklearn
from ._stream import ModelReader, ModelWriter
from ._tensor import Tensor
from ._tree_models import DecisionTree, HistogramGradientBoosting, RandomForest
from ._trees import Trees
from ._vector_math import VectorMath

__all__ = [
    "BC",
    "BCHW",
    "BHW",
    "BSF",
    "DecisionTree",
    "GaussianNaiveBayes",
    "HistogramGradientBoosting",
    "KMeans",
    "Layout",
    "MatMul",
    "Matrix",
    "ModelFormatException",
    "ModelKind",
    "ModelReader",
    "ModelWriter",
    "OpaqueModel",
    "Persistable",
    "RandomForest",
    "Ridge",
    "Tensor",
    "Trees",
    "VectorMath",
    "from_sklearn",
    "kernels",
    "load_model",
    "models",
    "peek_kind",
    "register_reader",
    "save_model",
]
