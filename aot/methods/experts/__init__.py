"""MC-MoE: a bit width for each of a Mixtral's experts, and skipping experts that weigh little."""
