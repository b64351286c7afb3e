"""Runs IREE's compiler, and mends what it makes between its phases."""
