"""EAGLE draft heads: reading published ones, compiling them into a build, and training new ones."""
