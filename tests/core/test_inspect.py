import argparse

import pytest

from basalt_npu import runtime
from basalt_npu._cli import inspect
from basalt_npu.core import ModelFormatException, load_model, peek_kind, save_model
from support.core_models import CASES
from support.core_payloads import EXAMPLES


@pytest.fixture
def printed(path, capsys):
    def run():
        assert inspect.run(argparse.Namespace(file=str(path))) == 0
        return capsys.readouterr().out.removeprefix(f"{path}: ")

    return run


@pytest.mark.parametrize("name", [*EXAMPLES, *CASES])
def test_every_kind_is_described(name, stored, path, printed):
    model = stored(name, EXAMPLES[name][0]) if name in EXAMPLES else CASES[name][0]
    save_model(path, model)
    first, *rest = printed().splitlines()
    assert first == f"{model.kind.name} model, {path.stat().st_size} bytes"
    assert rest
    assert not [line for line in rest if " object at " in line or "array(" in line]


def test_a_pipeline_is_described_step_by_step(stored, printed):
    stored("PIPELINE", EXAMPLES["PIPELINE"][0])
    text = printed()
    assert "\n    step 'scale': STANDARD_SCALER\n      with_mean: True\n" in text
    assert "\n  final 'classify': LOGISTIC_REGRESSION\n" in text
    assert "\n    intercept: 0.5\n    weights: [1, -2]\n" in text


def test_a_payload_that_is_not_decoded_says_why(stored, printed):
    stored("PCA", 0)
    assert "not decoded: invalid PCA payload: the component count" in printed()


def test_a_checkpoint_is_described_and_is_no_model(path, printed):
    layer = runtime.Linear(5, 2)
    optimizer = runtime.AdamW(layer.parameters(), 0.01)
    layer(runtime.Tensor.zeros(1, 5)).sum().backward()
    optimizer.step()
    runtime.Checkpoint.save(path, layer, optimizer, 3, 0.1)
    text = printed()
    assert "  epoch: 3\n  loss: 0.1\n  learning_rate: 0.01\n  optimizer_step: 1\n" in text
    assert "  weights: 12\n    weight: shape (10,), from " in text
    assert "    optimizer/adamw/" in text
    for load in (load_model, peek_kind):
        with pytest.raises(ModelFormatException, match=r"a training checkpoint, not a \.bsl model"):
            load(path)


def test_another_file_is_refused(path, printed):
    path.write_bytes(b"PK\3\4")
    with pytest.raises(ValueError, match=r"must start with b'BSLT' .* or b'BSLK' .* got b'PK"):
        printed()
