"""`python -m tests.support.ptx MODULE ...` or `... -c CODE`: Python, with an emulated CUDA device."""

import subprocess
import sys

from tests.support.ptx.child import python

if len(sys.argv) < 2:
    sys.exit(__doc__)
sys.exit(subprocess.call(python(*([] if sys.argv[1].startswith("-") else ["-m"]), *sys.argv[1:])))
