"""Every scenario of tests/distributed, so that one start of the ranks serves them all."""

from support import (
    agreement_scenarios,
    ascend_scenarios,
    sharded_state_scenarios,
    sharding_scenarios,
)

__all__ = ["SCENARIOS", "agreement_scenarios", "ascend_scenarios", "sharded_state_scenarios"]
SCENARIOS = sharding_scenarios.SCENARIOS
