"""The text that all four models read, and their tokenizer."""

import hashlib
import random
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from recipes import Recipe
from shapes import VOCABULARY
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

END = "<|endoftext|>"
NGRAM = 4


class Corpus:
    """`training` and `held_out` are [texts, length], from different files."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self.recipe = recipe
        paths = [path for path in sorted(folder.rglob(recipe.files)) if not path.is_symlink()]
        files = [path.read_text("utf-8", "replace") for path in paths]
        if len(files) < (least := 1 / recipe.held_out):
            found = f"{len(files)} files named {recipe.files}"
            raise SystemExit(f"{folder} holds {found}; give at least {least:g}")
        self.sha256 = hashlib.sha256("".join(files).encode()).hexdigest()
        random.Random(0).shuffle(files)
        cut = round(recipe.held_out * len(files))
        self.tokenizer = _tokenizer(files[cut:])
        self.held_out, self.training = self._texts(files[:cut]), self._texts(files[cut:])
        if not len(self.held_out) or not len(self.training):
            raise SystemExit(f"{folder} holds too little text that suits the recipe")

    def prompts(self, count: int, room: int) -> list[str]:
        """Held-out texts that no file ends in, cut to leave `room` for a reply."""
        texts = shuffled(self.held_out, 0)[:, :-room]
        whole = texts[(texts != self.tokenizer.eos_token_id).all(1)]
        return list(self.tokenizer.batch_decode(whole[:count]))

    def _texts(self, files: list[str]) -> Tensor:
        recipe, encoded = self.recipe, self.tokenizer([text + END for text in files]).input_ids
        ids = torch.cat([torch.tensor(part) for part in encoded])
        texts = ids[: len(ids) // recipe.length * recipe.length].view(-1, recipe.length)
        file_of = (texts == self.tokenizer.eos_token_id).sum(1).cumsum(0).tolist()
        kept, taken = [], Counter[int]()
        for index in shuffled(torch.arange(len(texts)), 0).tolist():
            has_room = taken[file_of[index]] < recipe.most_from_file
            if has_room and repeats(texts[index].tolist()) >= recipe.repeats:
                taken[file_of[index]] += 1
                kept.append(index)
        return texts[sorted(kept)]


def repeats(ids: list[int]) -> float:
    """The share of a text's n-grams that have come earlier in it."""
    ngrams = list(zip(*(ids[start:] for start in range(NGRAM)), strict=False))
    return 1 - len(set(ngrams)) / len(ngrams)


def shuffled(texts: Tensor, seed: int) -> Tensor:
    return texts[torch.randperm(len(texts), generator=torch.Generator().manual_seed(seed))]


def _tokenizer(files: list[str]) -> Any:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(files, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)
