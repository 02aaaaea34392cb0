"""The 26 kinds of model that come only from files: they load, predict and save, and do not train.

``load_model`` returns them. Their names serve for ``isinstance`` and for its ``expected`` argument.
"""

from ._families.density import GaussianMixture, IsolationForest, KernelDensity
from ._families.encoders import KBinsDiscretizer, LabelEncoder, OneHotEncoder
from ._families.features import PCA, PolynomialFeatures, SelectKBest
from ._families.kernel import SVC, KernelPCA, KernelRidge
from ._families.linear import Lasso, LinearRegression, LinearSVM, LogisticRegression
from ._families.networks import CNN, SequenceNetwork
from ._families.pipeline import Pipeline
from ._families.scalers import MinMaxScaler, SimpleImputer, StandardScaler
from ._families.sequence_layers import GRU, LSTM, SelfAttention, VanillaRNN

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "PCA",
    "SVC",
    "GaussianMixture",
    "IsolationForest",
    "KBinsDiscretizer",
    "KernelDensity",
    "KernelPCA",
    "KernelRidge",
    "LabelEncoder",
    "Lasso",
    "LinearRegression",
    "LinearSVM",
    "LogisticRegression",
    "MinMaxScaler",
    "OneHotEncoder",
    "Pipeline",
    "PolynomialFeatures",
    "SelectKBest",
    "SelfAttention",
    "SequenceNetwork",
    "SimpleImputer",
    "StandardScaler",
    "VanillaRNN",
]
