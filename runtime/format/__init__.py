"""What the builder and the runtime agree on: builds, deltas, and the arguments of the compiled step."""
