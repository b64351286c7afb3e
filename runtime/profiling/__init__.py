"""What `ingot bench --profile` measures."""
