"""Gives a process its emulated CUDA device. Python runs this at start-up if the folder is on PYTHONPATH."""

import os
from pathlib import Path

from benchmarks.gpu.cuda_stand_in import CudaStandIn
from tests.support.ptx.child import LIBRARY
from tests.support.ptx.machine import run

driver = CudaStandIn(run, Path(os.environ[LIBRARY]))  # `from sitecustomize import driver` gives its counts of calls.
