"""The basalt runtime: eager tensors, modules, optimizers and checkpoints on the CPU, over torch."""

from torch import no_grad

from ..core import BC, BCHW, BHW, BSF, Layout, ModelFormatException
from ._basalt import Basalt
from ._came import CAME
from ._checkpoint import Checkpoint
from ._context import NativeContext
from ._events import NativeMemoryEvent, NativeQueueEvent, OperatorExecutionEvent
from ._graph import Graph
from ._losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, Loss, MSELoss, SmoothL1Loss
from ._metrics import BasaltMetrics, MetricsSnapshot
from ._modules.attention import MultiheadAttention, SelfAttention, TransformerBlock
from ._modules.base import Module
from ._modules.dag import ComputationGraph
from ._modules.dense import Embedding, Linear
from ._modules.elementwise import Activation, Dropout
from ._modules.images import Conv2d, DepthwiseSeparableConv2d, Flatten, MaxPool2d
from ._modules.norms import BatchNorm2d, GroupNorm, LayerNorm
from ._modules.sequential import Sequential
from ._modules.torch_twin import copy_weights
from ._optimizer_base import Optimizer
from ._optimizers import SGD, AdamW
from ._schedulers import CosineAnnealingLR, LRScheduler, StepLR
from ._tensor import Tensor

__all__ = [
    "BC",
    "BCHW",
    "BHW",
    "BSF",
    "CAME",
    "SGD",
    "Activation",
    "AdamW",
    "BCEWithLogitsLoss",
    "Basalt",
    "BasaltMetrics",
    "BatchNorm2d",
    "Checkpoint",
    "ComputationGraph",
    "Conv2d",
    "CosineAnnealingLR",
    "CrossEntropyLoss",
    "DepthwiseSeparableConv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "Graph",
    "GroupNorm",
    "L1Loss",
    "LRScheduler",
    "LayerNorm",
    "Layout",
    "Linear",
    "Loss",
    "MSELoss",
    "MaxPool2d",
    "MetricsSnapshot",
    "ModelFormatException",
    "Module",
    "MultiheadAttention",
    "NativeContext",
    "NativeMemoryEvent",
    "NativeQueueEvent",
    "OperatorExecutionEvent",
    "Optimizer",
    "SelfAttention",
    "Sequential",
    "SmoothL1Loss",
    "StepLR",
    "Tensor",
    "TransformerBlock",
    "copy_weights",
    "no_grad",
]
