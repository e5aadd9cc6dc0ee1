"""A model as we run it, whatever its family."""
