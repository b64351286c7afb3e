"""The text that calibrations read, and how their results are evaluated."""
