"""What the operator and the optimizer both need on an Ascend NPU. Safe to import without one."""
