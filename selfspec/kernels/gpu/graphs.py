"""CUDA graphs: launches that are recorded once, and then cost the host one call."""

import gc
from collections.abc import Callable

import torch

from selfspec.host.locks import Lock

Replay = Callable[[], object]
_LOCK = Lock()  # torch allows a process one capture at a time.


def capture(work: Replay) -> Replay:
    """Records the launches of `work`, and runs none of them."""
    with _LOCK:
        graph, stream, collects = torch.cuda.CUDAGraph(), torch.cuda.Stream(), gc.isenabled()
        gc.disable()  # To free another graph meanwhile would spoil this one.
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                work()
        finally:
            if collects:
                gc.enable()
    return graph.replay
