"""Replacing a file so that readers see all of the old one or all of the new one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of ``path`` if the block ends without an error.

    As with a plain ``open``, a symbolic link is followed, an existing file keeps its mode, and
    one that the user may not write to raises ``PermissionError``.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"path must name a regular file, got {os.fspath(path)!r}")
    # Beside the target, since a rename is atomic only within one file system. Not mkstemp,
    # whose files ignore the umask.
    draft = target.parent / f".basalt-{secrets.token_hex(8)}.tmp"
    try:
        # A rename asks only for the directory's permission, so ask for the file's first.
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(target, os.O_WRONLY))
        file = draft.open("xb")
    except OSError as failure:
        failure.filename = os.fspath(path)
        raise
    try:
        with file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
