"""CUDA graphs: launches that are recorded once, and then cost the host one call."""

import gc
from collections.abc import Callable

import torch

Replay = Callable[[], object]


def capture(work: Replay) -> Replay:
    """Records the launches of `work`, and runs none of them."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # To free another graph meanwhile would spoil this one.
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            work()
    finally:
        if collects:
            gc.enable()
    return graph.replay
