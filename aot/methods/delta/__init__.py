"""Makes deltas: from a fine-tune and its base, from a BitDelta `diff.pt`, or from a LoRA adapter."""
