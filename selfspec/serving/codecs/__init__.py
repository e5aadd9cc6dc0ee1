"""A codec for each API: from its request to ours, and from our reply's events to its response."""
