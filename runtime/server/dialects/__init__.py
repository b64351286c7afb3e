"""The HTTP APIs. Each parses its bodies into the requests of `protocol.py`, and renders the events that answer them."""
