"""Fine-tunes that share one base: their stored deltas, their memory on the device, and their names."""
