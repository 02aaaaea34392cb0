"""The cases of the engines' self-checks and of ``basalt-npu verify``. Nothing here is public."""
