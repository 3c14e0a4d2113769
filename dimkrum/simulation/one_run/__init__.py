"""One run: its config, its rounds and its record."""
