"""Reads checkpoints and their tokenizers: safetensors, PyTorch, GGUF, GPTQ, AWQ and MC-MoE."""
