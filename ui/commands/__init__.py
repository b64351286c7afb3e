"""The subcommands of `ingot`."""
