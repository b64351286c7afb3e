"""Turbine custom ops. Each has a torch reference, a portable lowering and a tuned CPU lowering."""
