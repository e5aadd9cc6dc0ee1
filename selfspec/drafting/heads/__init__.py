"""Exit heads: their network, their files and the search for one that fits."""
