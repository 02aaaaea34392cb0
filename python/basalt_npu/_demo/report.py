"""The demo's table."""

from collections.abc import Sequence

from basalt_npu._demo.training import Run, state_bytes


def table(runs: Sequence[Run]) -> str:
    """A line for each optimizer, with its held-out loss, its time and the size of its state."""
    lines = [f"{'':<9}{'held-out loss':>18}{'optimizer time':>17}{'state':>11}{'bytes/weight':>15}"]
    for run in runs:
        loss = f"{run.held_out_loss:.3f} nats/byte"
        time = f"{1e3 * run.optimizer_seconds / len(run.losses):.2f} ms/step"
        state = f"{state_bytes(run.optimizer) / 2**20:.2f} MiB"
        lines.append(f"{run.name:<9}{loss:>18}{time:>17}{state:>11}{run.bytes_per_weight:>15.2f}")
    return "\n".join(lines)
