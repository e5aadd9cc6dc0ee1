"""Reads llama.cpp's files as the transformers model that they were converted from."""
