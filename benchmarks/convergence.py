"""Prints the tables of docs/optimizer/learning-rate.md and redraws its figure, on one thread."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import torch

import convergence_report as report
import convergence_steps as steps
import state_size
from convergence_problems import PROBLEMS
from convergence_results import Results
from convergence_sweep import sweep, untrained_loss

FIGURE = Path(__file__).parents[1] / "docs" / "optimizer" / "learning-rate.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="a JSON file of finished runs, to resume from")
    results = Results(parser.parse_args().results)
    torch.set_num_threads(1)
    # The convolutional net is trained with the default factoring on purpose.
    warnings.filterwarnings("ignore", "CAME: the state will take")

    sweeps = {}
    for problem in PROBLEMS.values():
        title = f"{problem.title}, {problem.steps:,} steps"
        sweeps[title] = sweep(problem, results)
        start = results.get(f"{problem.title}: untrained", partial(untrained_loss, problem))
        print(f"{title}, from a loss of {start:.3f}\n\n{report.loss_table(sweeps[title])}\n")
    sources = {
        name: results.get(f"Step sizes: {name}", partial(steps.ratios, gradients))
        for name, gradients in (("noise", steps.noise()), ("transformer", steps.transformer()))
    }
    print(f"Step size over AdamW's\n\n{report.step_table(sources)}\n")
    report.draw(sweeps, sources, FIGURE)
    print(f"Bytes of state for each weight\n\n{state_size.table()}")


if __name__ == "__main__":
    main()
