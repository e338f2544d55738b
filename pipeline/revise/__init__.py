"""Changing what a dataset already holds: `remove` and `rebuild`."""
