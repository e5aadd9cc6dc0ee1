"""The ops in Triton, for NVIDIA's GPUs. A program is replayed as a CUDA graph."""
