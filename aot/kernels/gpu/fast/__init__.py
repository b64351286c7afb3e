"""The kernels of GPUs that have shuffles and packed int8 dot products, and perhaps matrix units.

One source serves all of them. What differs is in `isa.py` and `matrix_units.py`.
"""
