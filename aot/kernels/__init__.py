"""Kernels, written as MLIR by Python: tuned ones for each CPU, and one portable set for every GPU."""
