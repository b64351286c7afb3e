"""The syntaxes in which models write a call's arguments. Each has a grammar for a schema, and a reader to JSON."""
