"""Running a test as a user whom file permissions bind."""

import contextlib
import os


@contextlib.contextmanager
def ordinary_user():
    """Give up root's right to write to any file, where the tests run as root."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
