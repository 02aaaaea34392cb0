"""What the commands ``basalt-npu`` and ``basalt-sim`` share."""

import argparse
import platform
import sys
from collections.abc import Sequence

import ml_dtypes
import numpy as np


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the ``run`` of the subcommand that the arguments choose. An error becomes one line."""
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def simulator_versions() -> dict[str, str]:
    """Return the versions of what the simulator runs on."""
    return {
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "numpy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
    }
