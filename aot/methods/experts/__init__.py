"""MC-MoE: a bit width for each expert, and skipping experts that weigh little."""
