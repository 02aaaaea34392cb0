"""CAME as an optimizer of ms-swift.

    swift sft --external_plugins examples/ms_swift_plugin.py --optimizer came --model ...

The rate, betas and weight decay are those that AdamW would get. CAME's own options go in
`--optim_args momentum_dtype=int8,factoring=auto`.
"""

from typing import Any

from swift.optimizers import OptimizerCallback, optimizers_map
from torch.optim import Optimizer

from basalt_npu import came_for_trainer


class CameCallback(OptimizerCallback):
    def __init__(self, args: Any, trainer: Any) -> None:
        super().__init__(args, trainer)
        self.came = came_for_trainer(args)

    def create_optimizer(self, model: Any = None) -> Optimizer:
        self.trainer.optimizer_cls_and_kwargs = self.came
        return super().create_optimizer(model)


optimizers_map["came"] = CameCallback
