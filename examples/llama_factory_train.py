"""`llamafactory-cli train`, with CAME in place of AdamW.

    python examples/llama_factory_train.py config.yaml
    torchrun --nproc-per-node 8 examples/llama_factory_train.py config.yaml

The rate, betas and weight decay are those that AdamW would get. CAME's own options go in the
configuration, as `optim_args: momentum_dtype=int8,factoring=auto`. The PPO stage, and settings that
choose an optimizer (`use_galore`, `loraplus_lr_ratio` and the like, or an `optimizer` section for
DeepSpeed), keep their own.
"""

from llamafactory.train.tuner import run_exp
from transformers import Trainer

from basalt_npu import came_for_trainer

if __name__ == "__main__":
    # LLaMA-Factory's list of optimizers is closed, and its trainers fall back on this method.
    Trainer.get_optimizer_cls_and_kwargs = staticmethod(
        lambda args, model=None: came_for_trainer(args)
    )
    run_exp()
