"""CAME as an optimizer of torchtitan 0.4. With this file on the path, a recipe says:

    from torchtitan_optimizer import CAME

    def llama3_8b_came():
        config = llama3_8b()
        config.optim.optimizer.optimizers = [CAME.Config(pattern=".*", lr=3e-4)]
        return config

This class has stepped, saved and resumed in torchtitan's container of optimizers. It has not run in
torchtitan's training loop, which needs a GPU and a nightly torch.
"""

from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from torchtitan.components.optim.optimizer import BaseOptimizer

import basalt_npu


class CAME(basalt_npu.CAME, BaseOptimizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        lr: float
        betas: tuple[float, float, float] = (0.9, 0.95, 0.9999)
        weight_decay: float = 0.1
        momentum_dtype: str = "float32"

    def __init__(self, config: Config, *, params: ParamsT) -> None:
        super().__init__(
            params,
            lr=config.lr,
            betas=config.betas,
            weight_decay=config.weight_decay,
            momentum_dtype=config.momentum_dtype,
            bias_correction=True,  # So that AdamW's rate carries over.
        )
