"""The demo's text, as UTF-8 bytes."""

import io
from pathlib import Path

import chardet

MIN_BYTES = 2000
# More than a short run can look at.
MAX_BYTES = 32 << 20


def read(path: Path | None) -> bytes:
    """The start of a user's text file, in any encoding, or the topics of Python's ``help()``."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    with path.open("rb") as file:
        data = file.read(MAX_BYTES)
    encoding = chardet.detect(data, max_bytes=MAX_BYTES)["encoding"] or "utf-8"
    data = io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read().encode()
    if b"\0" in data:
        raise ValueError(f"{path} must be text, but it has NUL bytes")
    if len(data) < MIN_BYTES:
        raise ValueError(f"{path} must have at least {MIN_BYTES} bytes of text, got {len(data)}")
    return data
