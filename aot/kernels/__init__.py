"""Generators of MLIR text: the tuned CPU kernels, and the portable matmul."""
