"""Runs CUDA kernels without a GPU, by interpreting their PTX in NumPy. It checks numbers and indexing, never speed.

`python -m tests.support.ptx MODULE ...` or `... -c CODE` runs Python with an emulated CUDA device; tests use `child`.

    syntax        PTX text -> statements
    operands      reading and writing registers
    arithmetic    the table of instructions that only compute
    instructions  a statement -> a function that runs it for many threads
    program       a kernel's basic blocks, and their order
    memory        global, shared and local memory, and their checks
    machine       runs a launch
"""


class KernelError(Exception):
    """A kernel did what a GPU forbids or leaves undefined, or what the interpreter does not know."""
