"""The Hugging Face Trainer with peft's LoRA, on a tiny Llama that is made on the spot."""

import peft
import pytest
import torch
import transformers

from basalt_npu import CAME, came_for_trainer
from support.came_cases import assert_identical

TOKENS = (torch.arange(32)[:, None] + torch.arange(12)) % 16
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def make_trainer(folder, options, dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    lora = peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.1)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    args = transformers.TrainingArguments(
        str(folder),
        learning_rate=3e-3,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **arguments,
    )
    return transformers.Trainer(
        peft.get_peft_model(model, lora),
        args,
        train_dataset=EXAMPLES,
        optimizer_cls_and_kwargs=came_for_trainer(args, **options),
    )


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"momentum_dtype": "int8"}, torch.bfloat16),
    ],
    ids=["float32", "a bfloat16 base and int8 momentum"],
)
def test_lora_learns_and_resumes_exactly(tmp_path, options, dtype):
    straight = make_trainer(tmp_path / "a", options, dtype, weight_decay=0.1)
    straight.train()
    resumed = make_trainer(tmp_path / "b", options, dtype, weight_decay=0.1)
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-3"))
    assert_identical(resumed.model.state_dict(), straight.model.state_dict())
    first, *_, last = (entry["loss"] for entry in straight.state.log_history if "loss" in entry)
    assert last < first
    assert resumed.optimizer.param_groups[0]["weight_decay"] == 0.1
    formats = {state["exp_avg"].dtype for state in resumed.optimizer.state.values()}
    assert (torch.int8 in formats) == ("momentum_dtype" in options)


def test_weight_decay_beside_the_class_is_not_dropped_in_silence(tmp_path):
    trainer = make_trainer(tmp_path, {})
    trainer.optimizer_cls_and_kwargs = (CAME, {"lr": 3e-3, "weight_decay": 0.1})
    with pytest.warns(UserWarning, match="put weight_decay in TrainingArguments"):
        trainer.create_optimizer()
