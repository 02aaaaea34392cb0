"""Prints the tables of docs/optimizer/learning-rate.md, on one thread."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import torch

import convergence_report as report
import convergence_rounding as rounding
import convergence_steps as steps
import state_size
from convergence_problems import PROBLEMS
from convergence_results import Results
from convergence_sweep import sweep, untrained_loss, vary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="a JSON file of finished runs, to resume from")
    results = Results(parser.parse_args().results)
    torch.set_num_threads(1)
    # The convolutional net is trained with the default factoring on purpose.
    warnings.filterwarnings("ignore", "CAME: the state will take")

    sweeps = {problem.title: sweep(problem, results) for problem in PROBLEMS.values()}
    print(f"Loss at the best rate\n\n{report.loss_table(sweeps)}\n")
    source = PROBLEMS["source"]
    curves = sweeps[source.title] | vary(source, results, sweeps[source.title])
    print(f"{source.title}\n\n{report.rate_table(curves)}\n")
    print(f"16-bit weights\n\n{report.rounding_table(rounding.compare(results))}\n")
    for problem in (PROBLEMS["finetune"], rounding.fine_tune(torch.float32)):
        start = results.get(f"{problem.title}: untrained", partial(untrained_loss, problem))
        print(f"{problem.title} starts from a loss of {start:.3f}.\n")
    sources = {
        name: results.get(f"Step sizes: {name}", partial(steps.ratios, gradients))
        for name, gradients in (("noise", steps.noise()), ("transformer", steps.transformer()))
    }
    print(f"Step size over AdamW's\n\n{report.step_table(sources)}\n")
    print(f"Bytes of state for each weight\n\n{state_size.table()}")


if __name__ == "__main__":
    main()
