"""Fine-tune a causal language model on a text file with CAME and the Hugging Face Trainer.

    pip install transformers accelerate
    python examples/finetune_with_trainer.py book.txt --output run --stop-after 20
    python examples/finetune_with_trainer.py book.txt --output run    # resumes at step 20

A run that stops and resumes ends with the same weights, bit for bit, as one that does not.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from basalt_npu import came_for_trainer


class StopAfter(TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--output", type=Path, required=True, help="folder for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--lr", type=float, default=5e-5, help="as for AdamW")
    parser.add_argument("--context", type=int, default=64, help="tokens in an example")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--stop-after", type=int, help="save and stop at this step")
    return parser.parse_args(arguments)


def read_examples(options: argparse.Namespace) -> list[dict[str, torch.Tensor]]:
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"{options.text} must be a readable UTF-8 file: {error}") from None
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    if len(tokens) < 10 * options.context:
        raise SystemExit(f"{options.text} needs {10 * options.context} tokens, got {len(tokens)}")
    windows = torch.tensor(tokens).unfold(0, options.context, options.context)
    return [{"input_ids": window, "labels": window} for window in windows]


def main(arguments: list[str] | None = None) -> Trainer:
    options = parse(arguments)
    examples = read_examples(options)
    held_out = min(len(examples) // 10, 32)
    args = TrainingArguments(
        output_dir=str(options.output),
        learning_rate=options.lr,
        weight_decay=0.01,
        max_steps=options.steps,
        warmup_steps=options.steps // 5,
        per_device_train_batch_size=4,
        logging_steps=10,
        save_total_limit=1,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype),
        args=args,
        train_dataset=examples[:-held_out],
        eval_dataset=examples[-held_out:],
        optimizer_cls_and_kwargs=came_for_trainer(args),
        callbacks=[StopAfter(options.stop_after)],
    )
    checkpoint = get_last_checkpoint(options.output) if options.output.is_dir() else None
    if checkpoint is None:
        print(f"Held-out loss at step 0: {trainer.evaluate()['eval_loss']:.4f}")
    trainer.train(resume_from_checkpoint=checkpoint)
    loss = trainer.evaluate()["eval_loss"]
    print(f"Held-out loss at step {trainer.state.global_step}: {loss:.4f}")
    return trainer


if __name__ == "__main__":
    main()
