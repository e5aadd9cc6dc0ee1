"""The one loop, and the sequences that it runs."""
