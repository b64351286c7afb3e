"""The command line of a benchmark that offers several measurements."""

import argparse
from collections.abc import Callable

from runtime.system.errors import report_errors


def run_chosen(parser: argparse.ArgumentParser, *measurements: Callable[[argparse.Namespace], None]) -> None:
    """Run the measurement that the command line names. Their docstrings are the help."""
    by_name = {each.__name__: each for each in measurements}
    meaning = " ".join(f"{name}: {each.__doc__}" for name, each in by_name.items())
    parser.add_argument("measurement", choices=by_name, help=meaning)
    options = parser.parse_args()
    with report_errors():
        by_name[options.measurement](options)
