"""The chat in a terminal, and what the commands print."""
