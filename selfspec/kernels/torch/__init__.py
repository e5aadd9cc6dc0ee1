"""The ops in torch, for GPUs and as a reference."""
