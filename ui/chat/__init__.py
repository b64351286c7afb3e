"""What the terminal's chat and the browser's share."""
