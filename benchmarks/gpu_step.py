"""One whole optimizer step on a GPU, host included, against fused AdamW and its target.

python benchmarks/gpu_step.py                              # every row; needs about 60 GB
python benchmarks/gpu_step.py --work LoRA --work ResNet    # the rows that have these words
TRITON_INTERPRET=1 python benchmarks/gpu_step.py --tiny    # only to try the script

bitsandbytes and flashoptim take part if they are installed.
"""

import argparse
import importlib.util
import pkgutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import came_pytorch
import torch

from basalt_npu import CAME
from basalt_npu.optim import engines
from came_step import (
    ADAMW,
    CAME_PYTORCH,
    FUSED_ADAMW,
    GPT2,
    LORA,
    RESNET,
    Maker,
    Work,
    make_optimizer,
)
from harness import compare, interleave, markdown, rounded
from shapes import large_lora, llama_1b

MEMORY = "the memory's limit"
# Without its extra bits, FlashAdamW moves the fewest bytes, and keeps 16 bits a weight as we do.
NARROW_PEERS = {
    "bitsandbytes": ("optim.AdamW8bit", {}),
    "flashoptim": ("FlashAdamW", {"master_weight_bits": None}),
}


class Case(NamedTuple):
    """A row of the table. ``target`` is the most that our time should be over fused AdamW's."""

    work: Work
    target: float
    momentum_dtype: torch.dtype = torch.float32


CASES = (
    Case(GPT2, 1.2),
    Case(Work("Llama 1B, fp32", llama_1b()), 1.2),
    Case(Work("Llama 1B, bf16, int8 momentum", llama_1b(), torch.bfloat16), 1.0, torch.int8),
    Case(LORA, 0.7),
    Case(Work("1,444 LoRA tensors of rank 32, bf16", large_lora(), torch.bfloat16), 0.7),
    Case(RESNET, 1.5),
    Case(RESNET._replace(name=f"{RESNET.name}, channels_last", channels_last=True), 1.5),
)


def peers_of(case: Case, device: torch.device) -> dict[str, Maker]:
    peers: dict[str, Maker] = {ADAMW: FUSED_ADAMW, CAME_PYTORCH: came_pytorch.CAME}
    if case.momentum_dtype == torch.int8 and device.type == "cuda":
        for package, (name, options) in NARROW_PEERS.items():
            if importlib.util.find_spec(package):
                peers[package] = partial(pkgutil.resolve_name(f"{package}:{name}"), **options)
    return peers


def copy_of_least_bytes(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """A plain copy that moves what any step must: the gradient once, weights and state twice."""
    tensors = [t for state in optimizer.state.values() for t in state.values()]
    params = optimizer.param_groups[0]["params"]
    moved = 3 * sum(p.nbytes for p in params) + 2 * sum(
        t.nbytes for t in tensors if torch.is_tensor(t)
    )
    source = torch.zeros(moved // 8, dtype=torch.int32, device=params[0].device)
    return partial(torch.empty_like(source).copy_, source)


def rows_of(case: Case, device: torch.device, rounds: int) -> Iterator[tuple[str, ...]]:
    """One peer at a time, so that the largest model fits. Each time includes the wait."""
    wait = torch.get_device_module(device).synchronize
    maker = partial(CAME, momentum_dtype=case.momentum_dtype, backend="triton")
    ours = make_optimizer(maker, case.work, str(device))
    ours.step()
    if declined := [route for route in ours.explain() if route.engine != "triton"]:
        raise SystemExit(
            f"The triton engine does not take {declined[0].name}: {declined[0].reason}"
        )

    def row(peer: str, step: Callable[[], object]) -> tuple[str, ...]:
        rivals = {"ours": lambda: (ours.step(), wait()), peer: lambda: (step(), wait())}
        result = compare(
            case.work.name, interleave(rivals, rounds, warmup=min(rounds // 4, 5)), peer
        )
        high, median, low = (rounded(1 / speed) for speed in result.quartiles())
        times = (result.ours_seconds, result.peer_seconds)
        milliseconds = (f"{1e3 * statistics.median(each):.3g}" for each in times)
        target = case.target if peer == ADAMW else 1.0 if peer in NARROW_PEERS else ""
        return (case.work.name, peer, *milliseconds, median, f"{low} to {high}", str(target))

    for peer, peer_maker in peers_of(case, device).items():
        yield row(peer, make_optimizer(peer_maker, case.work, str(device)).step)
    yield row(MEMORY, copy_of_least_bytes(ours))


def shrunk(case: Case) -> Case:
    shapes = [tuple(min(side, 16) for side in shape) for shape in case.work.shapes[:2]]
    return case._replace(work=case.work._replace(shapes=shapes))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", action="append", help="a word of a row's name (default: all)")
    parser.add_argument("--tiny", action="store_true", help="two tiny tensors, and two rounds")
    arguments = parser.parse_args(words)
    engine = engines.load("triton")
    if reason := engine.unavailable_reason():
        parser.error(reason)
    device = engine.device()
    if device.type == "cpu" and not arguments.tiny:
        parser.error("Triton's interpreter can only run --tiny")
    cases = [case for case in CASES if any(w in case.work.name for w in arguments.work or [""])]
    if not cases:
        parser.error(f"--work must be part of one of {[case.work.name for case in CASES]}")

    name = getattr(torch.get_device_module(device), "get_device_name", lambda: "The interpreter")()
    print(
        f"{name}, torch {torch.__version__}, Triton {pkgutil.resolve_name('triton:__version__')}\n"
    )
    cases, rounds = (list(map(shrunk, cases)), 2) if arguments.tiny else (cases, 41)
    head = ("Work", "Peer", "Ours, ms", "Peer, ms", "Ours over the peer's", "Quartiles", "Target")
    print(markdown(head, (row for case in cases for row in rows_of(case, device, rounds))))


if __name__ == "__main__":
    main()
