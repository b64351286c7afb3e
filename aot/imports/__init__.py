"""Checkpoints in other layouts: GGUF, GPTQ, AWQ, MC-MoE's, and floats with stacked experts."""
