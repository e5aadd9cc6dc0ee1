"""The search for layers to skip, the sets that it has found, and what stands in for them."""
