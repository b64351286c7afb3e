"""Weight formats, and rounding to them."""
