"""Continuous batching: requests, the KV cache's slots, prefix caching, sampling and speculative decoding."""
