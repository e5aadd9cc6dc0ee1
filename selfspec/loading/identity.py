"""Tells checkpoints apart by their weights."""

import hashlib

import torch

from selfspec.blocks.model import Model
from selfspec.kernels.backend import Matrix


def fingerprint(model: Model) -> str:
    """A hash of eight rows of every matrix, and of the norms. Stored heads rely on it.

    Values are rounded to what both bf16 and fp16 can hold, so that loading in another dtype keeps
    the hash. Only fp32 weights loaded as fp16 escape that, by being rounded twice.
    """
    matrices = [(table.backend, table.matrix) for table in (model.embedding, model.lm_head)]
    for block in (branch.block for branch in model.route):
        matrices += [(block.backend, x) for x in vars(block).values() if isinstance(x, Matrix)]
    samples = [
        backend.unpack(matrix, [(matrix.outputs - 1) * step // 7 for step in range(8)])
        for backend, matrix in matrices
    ]
    digest = hashlib.sha256()
    for sample in samples + [branch.norm.weight for branch in model.route]:
        digest.update(sample.cpu().bfloat16().half().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()[:32]
