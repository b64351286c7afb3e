"""Constrained decoding: grammars for JSON schemas and tool calls, and the parser of those calls."""
