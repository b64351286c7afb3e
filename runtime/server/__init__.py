"""`ingot serve`: an engine behind HTTP APIs. `protocol.py` says how the parts fit together."""
