"""Replacing a file so that readers see all of the old one or all of the new one."""

import contextlib
import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]

_ACL = "system.posix_acl_access"


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of ``path`` if the block ends without an error.

    As with a plain ``open``, a symbolic link is followed, and an existing file keeps its owner,
    group, mode and access control list.

    Raises:
        PermissionError: The user may not write to the file, or may not give a new one its owner
            and group.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"path must name a regular file, got {os.fspath(path)!r}")
    # Beside the target, since a rename is atomic only within one file system. Not mkstemp,
    # whose files ignore the umask.
    draft = target.parent / f".basalt-{secrets.token_hex(8)}.tmp"
    try:
        old = _status_if_writable(target)
        # Private at first: whoever opened it before it had the old permissions could read on.
        mode = 0o666 if old is None else 0o600
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except OSError as failure:
        failure.filename = os.fspath(path)
        raise
    try:
        with open(descriptor, "wb") as file:
            if old is not None:
                _copy_permissions(path, old, descriptor)
            yield file
            file.flush()
            os.fsync(descriptor)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _status_if_writable(target: Path) -> os.stat_result | None:
    """None for a missing file. A rename would ask only for the directory's permission."""
    try:
        with open(os.open(target, os.O_WRONLY), "wb") as file:
            return os.fstat(file.fileno())
    except FileNotFoundError:
        return None


def _copy_permissions(path: StrPath, old: os.stat_result, descriptor: int) -> None:
    new = os.fstat(descriptor)
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        try:
            os.fchown(descriptor, old.st_uid, old.st_gid)
        except OSError as failure:
            raise PermissionError(
                f"{os.fspath(path)!r} must keep its owner ({old.st_uid}) and group ({old.st_gid}), "
                "which this user cannot give to a file: delete it first, or use another name"
            ) from failure
    if sys.platform == "linux":
        if (acl := _read_acl(path)) is not None:
            os.setxattr(descriptor, _ACL, acl)
        elif _read_acl(descriptor) is not None:  # Inherited from the directory.
            os.removexattr(descriptor, _ACL)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _read_acl(file: StrPath | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL)
    except OSError as failure:
        if failure.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise
