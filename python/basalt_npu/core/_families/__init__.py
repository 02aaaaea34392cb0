"""The classes of ``basalt_npu.core.models``, with one module for each family."""
