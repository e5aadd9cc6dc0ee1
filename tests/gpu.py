"""Where the GPU's kernels are tested: on a GPU if there is one, and else in Triton's interpreter."""

from importlib.util import find_spec

import interpreter
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu" and find_spec("triton"):
    interpreter.start()
