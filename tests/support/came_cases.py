"""CAME as the paper gives it, in float64, and helpers that drive an optimizer."""

import copy

import numpy as np
import torch

from basalt_npu import CAME

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class Float64Came:
    """Algorithm 2 of Luo et al. 2023 for one parameter, with decoupled weight decay."""

    def __init__(
        self, param, lr, eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999),
        weight_decay=0.0, bias_correction=False,
    ):  # fmt: skip
        self.param = param.detach().double().cpu().numpy().copy()
        self.lr, self.eps, self.clip, self.betas = lr, eps, clip_threshold, betas
        self.weight_decay, self.bias_correction, self.steps = weight_decay, bias_correction, 0
        self.means = {}

    def average(self, name, value, beta):
        self.means[name] = beta * self.means.get(name, 0) + (1 - beta) * value
        return self.means[name]

    def factored(self, name, squares, beta):
        r = self.average(f"{name}_row", squares.mean(-1, keepdims=True), beta)
        c = self.average(f"{name}_col", squares.mean(-2, keepdims=True), beta)
        return r * c / r.mean(-2, keepdims=True)

    def step(self, grad):
        g = grad.double().cpu().numpy()
        moment = self.factored if g.ndim >= 2 else self.average
        u = g / np.sqrt(moment("exp_avg_sq", g * g + self.eps[0], self.betas[1]))
        u = u / max(1, np.sqrt(np.mean(u * u)) / self.clip)
        update = m = self.average("exp_avg", u, self.betas[0])
        self.steps += 1
        if self.bias_correction:
            update = update / (1 - self.betas[0] ** self.steps)
        if g.ndim >= 2:
            instability = self.factored("exp_avg_res", (u - m) ** 2 + self.eps[1], self.betas[2])
            if self.bias_correction:
                instability = instability / (1 - self.betas[2] ** self.steps)
            update = update / np.sqrt(instability)
        self.param = self.param * (1 - self.lr * self.weight_decay) - self.lr * update


def random(shape, seed, dtype=torch.float32, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (values * scale).to(torch.get_default_device(), dtype)


def weights(shapes, dtype=torch.float32, scale=0.0):
    return [random(shape, 99, dtype, scale).requires_grad_() for shape in shapes]


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, step, scale=1.0):
    for index, param in enumerate(parameters(optimizer)):
        param.grad = random(param.shape, 1000 * step + index, param.dtype, scale)


def train(optimizer, steps, scale=1.0):
    """Take the numbered steps, on gradients that depend only on the number and the shapes."""
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(optimizer, step, scale)
        optimizer.step()
    return optimizer


def seeded(params, *args, **options):
    torch.manual_seed(0)
    return CAME(params, *args, **options)


def relative_error(got, want):
    got, want = (torch.as_tensor(x).detach().cpu().double() for x in (got, want))
    return ((got - want).norm() / want.norm()).item()


def snapshot(optimizer):
    params = parameters(optimizer)
    getattr(optimizer, "nonfinite_count", None)  # This waits for a device's counts.
    return copy.deepcopy([(p.detach(), optimizer.state.get(p, {})) for p in params])


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
