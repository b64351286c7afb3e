"""Runs a build's compiled step on a device."""
