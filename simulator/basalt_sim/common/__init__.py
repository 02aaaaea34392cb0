"""Plumbing that basalt_sim and basalt_npu share. Nothing in it is public."""
