"""A parameter's state: the live one, the saved one, and those of other optimizers."""

from basalt_npu.optim._state.live import initial_state

__all__ = ["initial_state"]
