"""Chooses the devices that a model runs on, and what goes on each."""
