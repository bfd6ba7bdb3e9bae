"""Array files: `dump`, `load` and their formats."""
