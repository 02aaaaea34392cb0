"""What the packages of basalt_npu share. Nothing here is public."""
