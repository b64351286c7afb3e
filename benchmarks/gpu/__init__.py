"""The GPU report, and what can be measured of GPU builds without a GPU."""
