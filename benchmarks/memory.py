"""A process's memory, as Linux reports it."""

import re
from pathlib import Path


def memory(process: int, field: str) -> int:
    """In bytes, with that of its children. `field` is one of /proc's, such as RssAnon."""
    own = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return (int(own[1]) * 1024 if own else 0) + sum(memory(int(each), field) for each in children)
