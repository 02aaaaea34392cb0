"""Parameters that are divided among ranks, and the sums that their shards exchange."""
