"""llama.cpp, driven through its C interface so that its Python wrapper costs it nothing."""

import time
from pathlib import Path

import llama_cpp


class Llama:
    def __init__(self, path: Path, threads: int, context: int, flash_attention: bool, int8_cache: bool = False) -> None:
        """Without flash attention, it can have only its keys in eight bits."""
        kind = llama_cpp.GGML_TYPE_Q8_0 if int8_cache else None
        self._model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            type_k=kind,
            type_v=kind if flash_attention else None,
            use_mmap=False,  # It repacks the weights, and would hold the mapped ones too.
            verbose=False,
        )
        self._greedy, self._prompt = llama_cpp.llama_sampler_init_greedy(), list[int]()
        features = llama_cpp.llama_print_system_info().decode().strip(" |")
        self.description = f"llama-cpp-python {llama_cpp.__version__}; {features}"

    def measure(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Prefill and decode tokens per second. Of a prompt that starts with the last one, only the rest is read."""
        kept, self._prompt, size = self._kept(prompt), prompt, self._model.n_batch
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._model.ctx), 0, kept, -1)
        began = time.perf_counter()
        tokens = [self._step(prompt[start : start + size]) for start in range(kept, len(prompt), size)][-1:]
        prefilled = time.perf_counter()
        for _ in range(new_tokens):
            tokens.append(self._step(tokens[-1:]))
        return (len(prompt) - kept) / (prefilled - began), new_tokens / (time.perf_counter() - prefilled)

    def _kept(self, prompt: list[int]) -> int:
        return min(len(self._prompt), len(prompt) - 1) * (prompt[: len(self._prompt)] == self._prompt)

    def _step(self, tokens: list[int]) -> int:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self._model.ctx, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        return llama_cpp.llama_sampler_sample(self._greedy, self._model.ctx, -1)


class BatchedLlama:
    """Several sequences in each call, as llama.cpp's server runs them, but with no HTTP to pay for."""

    def __init__(self, path: Path, threads: int, most_streams: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(str(path), n_threads=threads, flash_attn=flash_attention, verbose=False)
        settings = self._model.context_params
        settings.n_seq_max, settings.n_ctx, settings.n_threads_batch = most_streams, 256 * most_streams, threads
        self._context = llama_cpp.llama_init_from_model(self._model.model, settings)
        self._batch = llama_cpp.llama_batch_init(self._model.n_batch, 0, 1)
        self._greedy = llama_cpp.llama_sampler_init_greedy()

    def measure(self, prompt: list[int], new_tokens: int, streams: int) -> tuple[float, float]:
        """Prefill and decode tokens per second, over all the streams."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        began = time.perf_counter()
        tokens = self._step([prompt] * streams, 0)
        prefilled = time.perf_counter()
        for position in range(len(prompt), len(prompt) + new_tokens):
            tokens = self._step([[each] for each in tokens], position)
        return streams * len(prompt) / (prefilled - began), streams * new_tokens / (time.perf_counter() - prefilled)

    def _step(self, runs: list[list[int]], position: int) -> list[int]:
        batch, length = self._batch, len(runs[0])
        batch.n_tokens = len(runs) * length
        for row in range(batch.n_tokens):
            stream, place = divmod(row, length)
            batch.token[row], batch.pos[row] = runs[stream][place], position + place
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, place == length - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = range(length - 1, batch.n_tokens, length)
        return [llama_cpp.llama_sampler_sample(self._greedy, self._context, row) for row in rows]
