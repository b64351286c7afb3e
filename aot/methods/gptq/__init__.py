"""Calibrated quantization: GPTQ a layer at a time, and the choice of each Linear's bits."""
