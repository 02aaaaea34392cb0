"""Stand-ins for torchao's training weights: tensors that have no memory of their own."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    """Passes every call on to the tensor inside, as torchao's float8 weights do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        if func in (aten.detach.default, aten.clone.default, aten.view.default):
            return cls(result)
        return args[0] if func._schema.is_mutable else result


class Narrow(Wrapper):
    """Has only a few operators, and no views, as torchao's int8 weights do."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func not in (aten.detach.default, aten.clone.default, aten.copy_.default):
            raise NotImplementedError(func)
        return super().__torch_dispatch__(func, types, args, kwargs)


class Tagged(torch.Tensor):
    """A subclass with ordinary memory, which torch hands on to every result."""
