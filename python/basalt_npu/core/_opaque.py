"""A model as the bytes that a file holds."""

from typing import TYPE_CHECKING, Any

from basalt_sim.common import scalars

from ._kind import ModelKind
from ._model import Immutable
from ._stream import Buffer, ModelWriter, byte_view


class OpaqueModel(Immutable):
    """A kind and a payload, which save back to the same bytes. Two with the same of both are equal.

    The classes of ``basalt_npu.core.models`` derive from this one, and predict. ``load_model``
    gives a plain ``OpaqueModel`` for a payload that they cannot decode.

    Attributes:
        reason: Why ``load_model`` could not decode the payload, or None.
    """

    def __init__(self, kind: ModelKind, payload: Buffer, *, reason: str | None = None) -> None:
        self.kind = scalars.instance("kind", kind, ModelKind)
        self._payload: Buffer = bytes(byte_view("payload", payload))
        self.reason = reason

    @property
    def payload(self) -> bytes:
        """The model's own bytes, without the file's header."""
        return bytes(self._payload)

    def write(self, writer: ModelWriter) -> None:
        """Append the payload."""
        writer.put_bytes(self.payload)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "payload" in state:  # A pickle of the dataclass that this class was in 0.1.0.
            self.kind, self._payload = state["kind"], state["payload"]
            self.reason = state.get("reason")
        else:
            super().__setstate__(state)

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
            if type(self) is not OpaqueModel or name.startswith("_") or "reason" not in vars(self):
                return object.__getattribute__(self, name)
            reason = self.reason or "it did not come from load_model; save it and load it again"
            raise AttributeError(
                f"this {self.kind.name} model has no {name}, because it is not decoded: {reason}"
            )
