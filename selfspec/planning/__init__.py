"""How much to draft, and from which sources."""
