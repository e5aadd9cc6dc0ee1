"""The search for layers to skip, and the sets that it has found."""
