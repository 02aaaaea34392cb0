"""The first four bytes of each file format, so that a loader can recognise the other's files."""

MODEL_MAGIC = b"BSLT"
CHECKPOINT_MAGIC = b"BSLK"
