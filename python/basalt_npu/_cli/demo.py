"""``basalt-npu demo``: train a small language model with CAME and with AdamW."""

import argparse
import importlib.util
from pathlib import Path

from basalt_sim.common.scalars import integer


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the command and its arguments."""
    parser = commands.add_parser("demo", help="train a byte-level transformer with CAME and AdamW")
    parser.add_argument(
        "text", nargs="?", type=Path, help="a text file (default: Python's own documentation)"
    )
    parser.add_argument("--steps", type=int, default=400, help="for each optimizer (default: 400)")
    parser.add_argument("--seed", type=int, default=0, help="of weights and batches (default: 0)")
    parser.add_argument(
        "--plot", type=Path, default=Path("came-demo.png"), help="(default: came-demo.png)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Train, print the table, and draw the loss curves if matplotlib is installed."""
    integer("--steps", options.steps, 1)
    integer("--seed", options.seed, -(2**63), 2**64 - 1)
    from basalt_npu._demo import corpus, report, training

    can_plot = importlib.util.find_spec("matplotlib") is not None
    if can_plot:
        from basalt_npu._demo import plot

        plot.check_path(options.plot)
    text = corpus.read(options.text)
    source = options.text or "Python's documentation"
    print(f"Training on {len(text):,} bytes of {source}; a tenth is held out.")
    print(f"Every optimizer peaks at lr={training.LEARNING_RATE:g}. CAME has bias_correction=True.")
    results = training.compare(text, options.steps, options.seed)
    print(report.table(results))
    if can_plot:
        plot.save(results, options.plot)
        print(f"Saved the loss curves to {options.plot}")
    else:
        print("Skipped the plot, which needs matplotlib: pip install matplotlib")
    return 0
