"""Measures an engine's speed, and where a step's time goes."""
