"""MT-Bench's questions."""

import json
from pathlib import Path

from runtime.system.files import read_text


def read_questions(path: Path) -> list[str]:
    """The first turn of each."""
    return [json.loads(line)["turns"][0] for line in read_text(path).split("\n") if line.strip()]
