"""OpenVINO GenAI on the same GGUF file as llama.cpp, which it turns into its own int4 weights."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np


class OpenVino:
    def __init__(self, path: Path, threads: int) -> None:
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Otherwise, importing it sends a usage report.
        import openvino
        import openvino_genai

        with TemporaryDirectory() as empty:
            no_tokenizer = openvino_genai.Tokenizer(empty)
        self._pipeline = openvino_genai.LLMPipeline(str(path), no_tokenizer, "CPU", INFERENCE_NUM_THREADS=threads)
        self._tensor, self._settings = openvino.Tensor, openvino_genai.GenerationConfig
        self.description = f"OpenVINO GenAI {openvino_genai.__version__}"

    def measure(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Prefill and decode tokens per second, by its own clock. It does not read a repeated prompt again."""
        settings = self._settings(max_new_tokens=new_tokens + 1, ignore_eos=True, eos_token_id=0)
        metrics = self._pipeline.generate(self._tensor(np.array([prompt])), settings).perf_metrics
        return 1000 * len(prompt) / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean
