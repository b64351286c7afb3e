"""The builder: from a checkpoint to a compiled, self-contained build. Its public face is `python -m aot.export`."""
