"""CAME as an optimizer of torchtitan 0.4, and a recipe that uses it.

    PYTHONPATH=/path/to/examples MODULE=torchtitan_recipe CONFIG=llama3_8b_came ./run_train.sh

torchtitan's training loop needs a GPU, so this recipe has not trained a model. The optimizer has
stepped, saved and resumed inside torchtitan's own container of optimizers.
"""

from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from torchtitan.components.optim.optimizer import BaseOptimizer
from torchtitan.trainer import Trainer
from torchtitan_recipes.models.llama3 import llama3_8b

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


def llama3_8b_came() -> Trainer.Config:
    config = llama3_8b()
    (adamw,) = config.optim.optimizer.optimizers
    config.optim.optimizer.optimizers = [CAME.Config(pattern=adamw.pattern, lr=adamw.lr)]
    return config
