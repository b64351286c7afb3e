"""Checkpoints that are quantized already: GGUF files, and GPTQ and AWQ safetensors."""
