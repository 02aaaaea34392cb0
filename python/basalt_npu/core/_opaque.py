"""A model as the bytes that a file holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from . import _args
from ._kind import ModelKind
from ._stream import ModelWriter, byte_view


@dataclass(frozen=True)
class OpaqueModel:
    """A kind and a payload, which save back to the same bytes. Two with the same of both are equal.

    The classes of ``basalt_npu.core.models`` derive from this one, and predict. ``load_model``
    gives a plain ``OpaqueModel`` for a payload that they cannot decode.

    Attributes:
        reason: Why ``load_model`` could not decode the payload, or None.
    """

    kind: ModelKind
    payload: bytes
    reason: ClassVar[str | None] = None  # Not a field: it is no part of what is stored.

    def __post_init__(self) -> None:
        _args.instance("kind", self.kind, ModelKind)
        if not isinstance(self.payload, bytes):
            object.__setattr__(self, "payload", bytes(byte_view("payload", self.payload)))

    def write(self, writer: ModelWriter) -> None:
        """Append the payload."""
        writer.put_bytes(self.payload)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OpaqueModel):
            return NotImplemented
        return self.kind == other.kind and self.payload == other.payload

    def __hash__(self) -> int:
        return hash((self.kind, self.payload))

    def __repr__(self) -> str:
        return f"<OpaqueModel kind={self.kind.name} bytes={len(self.payload)}>"

    if not TYPE_CHECKING:  # A type checker would take this to mean that every attribute exists.

        def __getattr__(self, name: str) -> object:
            if type(self) is not OpaqueModel or name.startswith("_") or "kind" not in vars(self):
                return object.__getattribute__(self, name)
            reason = self.reason or "it did not come from load_model; save it and load it again"
            raise AttributeError(
                f"this {self.kind.name} model has no {name}, because it is not decoded: {reason}"
            )


def undecoded(kind: ModelKind, payload: bytes, reason: str) -> OpaqueModel:
    """A model that gives ``reason`` to whoever tries to use it."""
    model = OpaqueModel(kind, payload)
    object.__setattr__(model, "reason", reason)
    return model
