"""Contiguous, plain copies of the tensors that an engine cannot take as they are."""

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_own_dispatch, is_lazy_value
from basalt_npu.optim._task import Task

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, in a dtype that the kernels have."""
    return tensor.dtype in DTYPES and not has_own_dispatch(tensor) and not is_lazy_value(tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is plain and contiguous."""
    return is_plain(tensor) and tensor.is_contiguous()


def as_dense(tensor: Tensor) -> Tensor:
    """The tensor if it is dense, or else a copy that is."""
    if is_dense(tensor):
        return tensor
    dtype = tensor.dtype if tensor.dtype in DTYPES else torch.float32
    dense = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    dense.copy_(tensor)
    return dense


class Staged:
    """A task on dense tensors. ``store`` brings its result back into the parameter.

    All memory is taken here, so that storing cannot fail for the lack of it.
    """

    def __init__(self, task: Task) -> None:
        self._original = task
        param, state = task.param, task.state
        if param.dtype in DTYPES:
            self._wide_change = None
            param = as_dense(param)
        else:
            # A float64 weight keeps its digits: its change is worked out in float32, from zero.
            self._wide_change = torch.empty(param.shape, dtype=param.dtype, device=param.device)
            lr = task.options.lr
            lr = lr.to(param.device, param.dtype) if isinstance(lr, Tensor) else lr
            self._keep = 1 - lr * task.options.weight_decay
            param = torch.zeros(param.shape, dtype=torch.float32, device=param.device)
        if has_own_dispatch(task.param):
            # Writing to a subclass runs code that is not ours. If that fails, the state must stay.
            state = state | {entry.key: state[entry.key].clone() for entry in task.layout.state}
        self.task = task._replace(param=param, grad=as_dense(task.grad), state=state)

    def store(self) -> None:
        original = self._original
        if self._wide_change is not None:
            original.param.mul_(self._keep).add_(self._wide_change.copy_(self.task.param))
        elif self.task.param is not original.param:
            original.param.copy_(self.task.param)
        if self.task.state is not original.state:
            for entry in original.layout.state:
                original.state[entry.key].copy_(self.task.state[entry.key])
