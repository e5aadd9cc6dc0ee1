"""Recall: lookup over all that the model has read and written, ranked by its own states."""
