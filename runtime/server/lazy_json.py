"""Writes JSON in pieces. A list may be given as an iterator, whose items are then made only as they are sent."""

import json
from collections.abc import Iterator, Mapping

COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
ASCII = json.JSONEncoder(separators=(",", ":"))  # Some readers of a stream take U+2028 for the end of a line.


def json_pieces(value: object, encoder: json.JSONEncoder) -> Iterator[str]:
    try:
        yield encoder.encode(value)
    except TypeError:  # It holds an iterator.
        if isinstance(value, Mapping):
            yield "{"
            for number, (key, item) in enumerate(value.items()):
                yield f"{',' if number else ''}{encoder.encode(key)}:"
                yield from json_pieces(item, encoder)
            yield "}"
        elif isinstance(value, list | Iterator):
            yield "["
            for number, item in enumerate(value):
                if number:
                    yield ","
                yield from json_pieces(item, encoder)
            yield "]"
        else:
            raise
