"""Measurements: speed, exactness and acceptance."""
