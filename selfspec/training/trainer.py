"""The training loop. It runs by the clock, saves as it goes, and resumes."""

import random
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from selfspec.drafting.heads.head_file import HeadShape
from selfspec.errors import SelfspecError
from selfspec.host.files import replacing
from selfspec.intervals import ratio
from selfspec.training.network import HeadNetwork
from selfspec.training.objective import Objective, standardise
from selfspec.training.optimiser import Soap
from selfspec.training.precision import fast_products
from selfspec.training.recipe import Recipe
from selfspec.training.store import Store

BATCH_TOKENS = 1728
RATE = 0.04  # The peak learning rate, times the square root of the width.
GENTLER = 0.5  # Scales that for a head that has been trained before.
DECAY = 0.5
OWN = 0.35  # The share of positions that see the head's own prediction, once it is half trained.
SAVE_SECONDS = 60


class Trainer:
    """Each process trains on its own store; gradients, and the clock, are shared."""

    def __init__(
        self, accelerator: Any, objective: Objective, store: Store, shape: HeadShape, recipe: Recipe
    ) -> None:
        self.accelerator, self.objective = accelerator, objective
        self.store, self.recipe = store, recipe
        batches = store.epoch(BATCH_TOKENS, random.Random(0))
        self.most_steps = recipe.epochs * len(batches)
        raw = objective.moments(store.read(*batch) for batch in batches[:16])
        moments = standardise(accelerator.reduce(raw, "mean"))
        self.network = HeadNetwork(shape, moments).to(objective.device)
        self.optimiser = Soap(dict(self.network.w.items()), shape.width, DECAY)
        self.losses: list[float] = []
        self.seconds = 0.0
        self.pretrained = False

    def start_from(self, tensors: dict[str, np.ndarray]) -> None:
        self.network.adopt(tensors)
        self.pretrained = True

    def train(self, budget: float, checkpoint: Path) -> None:
        self._resume(checkpoint)
        network = self.accelerator.prepare(self.network)
        deviation = self.network.moments[1, 3].clone()
        began, saved = monotonic() - self.seconds, self.seconds
        hidden = not self.accelerator.is_main_process
        layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            desc="Training", total=100, bar_format=layout, disable=hidden, mininterval=2
        ) as bar:
            for batch in islice(self._batches(), len(self.losses), None):
                step = len(self.losses)
                mine = max(step / self.most_steps, self.seconds / budget if step else 0)
                progress = float(self.accelerator.reduce(deviation.new_tensor(mine), "mean"))
                bar.update(min(100 * progress, 100) - bar.n)
                if progress >= 1:
                    break
                rng = torch.Generator().manual_seed(self.recipe.seed + step)
                own = OWN if progress > 0.5 or self.pretrained else 0
                texts = self.store.read(*batch)
                with fast_products(deviation.device):
                    loss = self.objective.loss(network, texts, own, deviation, rng)
                self.accelerator.backward(loss)
                schedule = min((step + 1) / 8, 1, (1 - progress) / 0.7)
                schedule *= GENTLER if self.pretrained else 1
                self.optimiser.step(RATE * self.network.shape.width**-0.5 * schedule)
                self.losses.append(loss.item())
                self.seconds = monotonic() - began
                bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
                if self.seconds - saved > min(SAVE_SECONDS, budget / 10):
                    saved = self.seconds
                    self._save(checkpoint)

    def metrics(self) -> dict[str, Any]:
        own = self.objective.agreement(self.network, self.store.held_out()).tolist()
        counts = torch.tensor(gather_object(own))  # [texts, depths, 3]
        metrics: dict[str, Any] = {
            "training_tokens": sum(gather_object([self._tokens_learned()])),
            "held_out_tokens": int(counts[:, 0, 0].sum()),
            "held_out_texts": len(counts),
        }
        for name, column in ("top1_by_depth", 1), ("top4_by_depth", 2):
            found = [ratio(x[:, [column, 0]].tolist(), share=True) for x in counts.unbind(1)]
            metrics[name] = [value and round(value, 4) for value, _ in found]
            metrics[f"{name}_ci"] = [ci and [round(x, 4) for x in ci] for _, ci in found]
        parts = torch.tensor(self.losses).split(-(-len(self.losses) // 50))
        curve = [round(float(part.mean()), 3) for part in parts]
        return metrics | {"steps": len(self.losses), "loss_curve": curve}

    def _tokens_learned(self) -> int:
        """Each counts once. The time may run out before the first pass over them ends."""
        steps = min(len(self.losses), self.most_steps // self.recipe.epochs)
        batches = islice(self._batches(), steps)
        return sum(len(texts) * self.store.shapes[path][1] for path, texts in batches)

    def _batches(self) -> Iterator[tuple[Path, list[int]]]:
        for epoch in count():
            yield from self.store.epoch(BATCH_TOKENS, random.Random(f"{self.recipe.seed}/{epoch}"))

    def _state(self) -> dict[str, Tensor]:
        return dict(self.network.state_dict()) | self.optimiser.tensors

    def _save(self, path: Path) -> None:
        progress = {"losses": torch.tensor(self.losses), "seconds": torch.tensor(self.seconds)}
        with replacing(path) as scratch:
            scratch.write_bytes(save(self._state() | progress))

    def _resume(self, path: Path) -> None:
        """Every process takes up the main one's state, so that they stay alike."""
        (content,) = broadcast_object_list([path.read_bytes() if path.exists() else None])
        if content is None:
            return
        try:
            saved = load(content)
            for name, x in self._state().items():
                x.copy_(saved[name])
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise SelfspecError(f"{path} is damaged; delete it and run again") from error
        self.losses, self.seconds = saved["losses"].tolist(), float(saved["seconds"])
