"""A file for each model family, named for its `model_type`. Its `FAMILY` is a subclass of `Config`."""
