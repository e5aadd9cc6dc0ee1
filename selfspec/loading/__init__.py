"""From a name, a folder or a transformers model to a checked `Target`. Start at `opening`."""
