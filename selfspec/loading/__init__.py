"""transformers loads, we run: from a name or folder to a checked `Model`."""
