"""Subcommands. Each module registers its own with `add_commands`, and imports heavy modules only when one is run."""
