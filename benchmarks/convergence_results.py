"""Keeps each finished run of the convergence benchmark, so that it can be stopped and resumed."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from basalt_sim.common.files import atomic_write


class Results:
    """The finished runs. With a path, they are read from that JSON file and added to it."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._runs = json.loads(path.read_bytes()) if path and path.exists() else {}

    def get(self, key: str, measure: Callable[[], Any]) -> Any:
        """The result under ``key``, which is measured if there is none yet."""
        if key not in self._runs:
            print(key, file=sys.stderr)
            self._runs[key] = measure()
            if self._path:
                with atomic_write(self._path) as file:
                    file.write(json.dumps(self._runs).encode())
        return self._runs[key]
