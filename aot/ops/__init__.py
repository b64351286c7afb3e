"""Turbine custom ops. Each has a torch reference, a lowering for CPUs and one for every GPU."""
