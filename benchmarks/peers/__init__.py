"""The engines that Ingot is timed against, and the model files that they read."""
