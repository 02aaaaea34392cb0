import pytest
import torch

from support.ranks import launch


def assert_all_pass(world, folder):
    failures = launch(world, folder, "support.triton_scenarios")
    assert failures
    assert not any(failures.values()), "\n".join(map("\n".join, failures.values()))


@pytest.mark.long
@pytest.mark.parametrize("world", [2, 4])
def test_shards_over_gloo(interpreter, tmp_path, world):
    assert_all_pass(world, tmp_path)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_fsdp2_over_nccl_with_and_without_offload(card, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # The ranks are forked.
    assert_all_pass(2, tmp_path)
