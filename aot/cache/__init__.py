"""The artifact cache: its keys, its entries, and freeing its space."""
