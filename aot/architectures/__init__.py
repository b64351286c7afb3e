"""The model families, each of which turns a `config.json` into a `ModelSpec`."""
