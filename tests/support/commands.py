"""Runs the `ingot` command."""

import io
import os
import subprocess
from contextlib import redirect_stderr, redirect_stdout

from tests.conftest import INGOT, run
from ui.cli import main


def spawn(*arguments, **options):
    return run([*INGOT, *arguments], **options)


def ingot(*arguments, piped=""):
    """Run the command in this process, with a real pipe as its stdin, and return what `spawn` would."""
    (reader, writer), stdin, status = os.pipe(), os.dup(0), 0
    os.write(writer, piped.encode())
    os.close(writer)
    os.dup2(reader, 0)
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            main(list(map(str, arguments)))
        except SystemExit as ending:
            status = ending.code
        finally:
            os.dup2(stdin, 0)
            os.close(stdin)
            os.close(reader)
    if isinstance(status, str):  # The interpreter prints it.
        print(status, file=stderr)
        status = 1
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())
