"""Forks after only torch has used threads, and prints what each child made of its work.

A guard that is set by our own first parallel region, or by importing `core`, comes too late here.
"""

import multiprocessing

import numpy as np
import torch

import basalt_npu
from support.operator_cases import make_inputs


def operator():
    return basalt_npu.apply_came_part4(**make_inputs((600, 600)))[0]


def optimizer():
    param = torch.ones(600, 600)
    param.grad = torch.arange(360_000.0).reshape(600, 600)
    basalt_npu.CAME([param], 1e-3).step()
    return param.numpy()


def core():
    from basalt_npu.core import kernels

    x = np.random.default_rng(0).normal(size=(20_000, 13))
    return kernels.kmeans_assign(x, x[:9], threads=2)[1]


def runtime():
    from basalt_npu.runtime import Tensor

    return np.asarray(Tensor.random((600, 600), seed=1, scale=1.0))


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    torch.set_num_threads(2)
    results = {}
    for work in (operator, optimizer, core, runtime):
        torch.ones(1 << 20).exp()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results[work] = pool.apply_async(work).get(60)
    for work, result in results.items():
        print(work.__name__, np.array_equal(result, work()))
