"""The Hugging Face example, on a tiny model that is made on the spot."""

import math
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
import transformers

from basalt_npu import CAME
from support.came_cases import assert_identical

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_with_trainer.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "text.txt").write_text(topics["assignment"], encoding="utf-8")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([topics["assignment"]], vocab_size=300, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    fast.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=301,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_stopping_and_resuming_changes_no_bit(folder, tmp_path, dtype):
    main = runpy.run_path(str(EXAMPLE))["main"]
    common = [str(folder / "text.txt"), f"--model={folder}", f"--dtype={dtype}"]
    common += ["--context=16", "--steps=20", "--lr=1e-2"]
    straight = main([*common, f"--output={tmp_path / 'a'}"])
    stopped = main([*common, f"--output={tmp_path / 'b'}", "--stop-after=7"])
    resumed = main([*common, f"--output={tmp_path / 'b'}"])
    assert (stopped.state.global_step, resumed.state.global_step) == (7, 20)
    assert_identical(resumed.model.state_dict(), straight.model.state_dict())
    halfway, final = (trainer.evaluate()["eval_loss"] for trainer in (stopped, resumed))
    guessing = math.log(301)
    assert final < halfway < guessing - 1


def test_without_lr_the_error_says_where_to_put_it(folder, tmp_path):
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.TrainingArguments(output_dir=str(tmp_path), learning_rate=1e-3),
        optimizer_cls_and_kwargs=(CAME, {}),
    )
    with pytest.raises(TypeError, match="optimizer_cls_and_kwargs="):
        trainer.create_optimizer()
