"""What a step costs on any device, counted at torch's dispatcher. The benchmarks use this too."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Costs(TorchDispatchMode):
    """Counts the calls that are no views, and the bytes of their tensor arguments and results.

    ``waits`` counts reads of a tensor's values by the host. ``peak`` is the most bytes that the
    results of these calls have held at one time.
    """

    def __init__(self):
        super().__init__()
        self.calls = self.bytes = self.waits = self.peak = self._held = 0

    def __enter__(self):
        # tolist() reads a host tensor without telling the dispatcher.
        tolist = torch.Tensor.tolist

        def counted(tensor):
            self.waits += 1
            return tolist(tensor)

        torch.Tensor.tolist = counted
        return super().__enter__()

    def __exit__(self, *exception):
        del torch.Tensor.tolist
        return super().__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.is_view or function.namespace == "profiler":
            return result
        arguments, results = _tensors((args, kwargs)), _tensors(result)
        self.calls += 1
        self.bytes += sum(tensor.nbytes for tensor in arguments + results)
        self.waits += function is torch.ops.aten._local_scalar_dense.default
        for tensor in results:
            if not any(tensor is argument for argument in arguments):
                self._hold(tensor.nbytes)
                weakref.finalize(tensor.untyped_storage(), self._hold, -tensor.nbytes)
        return result

    def _hold(self, count):
        self._held += count
        self.peak = max(self.peak, self._held)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
