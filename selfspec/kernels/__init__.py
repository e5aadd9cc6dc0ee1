"""The arithmetic. Blocks describe work as a list of `ops`; a backend runs such lists."""
