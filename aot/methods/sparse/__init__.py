"""SCAP: thresholds below which a Linear skips its inputs, and how they are found."""
