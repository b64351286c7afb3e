"""CPU kernels, in vectors as wide as the instruction set has."""
