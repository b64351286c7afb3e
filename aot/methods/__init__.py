"""Makes or reads the data of each method: GPTQ, MC-MoE, SCAP, BitDelta and EAGLE."""
