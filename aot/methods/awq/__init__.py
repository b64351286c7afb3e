"""The default calibration: input scales, as in AWQ, from one pass over a short built-in text."""
