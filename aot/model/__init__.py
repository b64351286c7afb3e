"""The forward pass, on compiled ops or on plain torch, and the weights that fill it."""
