"""What the head learns, and how well it has learned it."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from selfspec.blocks.model import Embedding, Model
from selfspec.training.network import normalise
from selfspec.training.store import Store, Texts

VOCABULARY = 8192  # Frequent tokens that drafts score, beside those of the context.
ALWAYS, THINNING = 1536, 6  # A batch scores the most frequent, and one in six of the rest.
HARD = 0.3  # The share of the target that goes to the model's first choice.
REGRESSION = 8.0
DEPTHS = 3

Network = Callable[..., Tensor]


def token_mass(store: Store, size: int) -> Tensor:
    """How much probability the model gave each token. Ties go to low ids, BPE's common ones."""
    mass = torch.linspace(0.05, 0, size)
    for path in store.shapes:
        with safe_open(path, "pt") as file:
            ids, logprobs = file.get_tensor("top_ids"), file.get_tensor("top_logprobs")
        mass.index_add_(0, ids.flatten(), logprobs.flatten().float().exp())
    return mass


class Objective:
    def __init__(self, model: Model, mass: Tensor) -> None:
        self.model = model
        self.device = torch.device(model.backend.device)
        self.vocabulary = mass.topk(min(VOCABULARY, len(mass))).indices
        self.place = torch.full((len(mass),), -1)
        self.place[self.vocabulary] = torch.arange(len(self.vocabulary))
        self.frequent = self._look_up(model.lm_head, self.vocabulary)

    def inputs(self, texts: Texts) -> tuple[Tensor, Tensor | None, Tensor]:
        """Embeddings, exit states unless the head is blind, and final states."""
        ids, order = texts["tokens"].unique(return_inverse=True)
        token = self._look_up(self.model.embedding, ids)[order]
        early = texts["early"].to(self.device, torch.float32) if "early" in texts else None
        return token, early, texts["final"].to(self.device, torch.float32)

    def moments(self, batches: Iterable[Texts]) -> Tensor:
        """The first two raw moments of what `HeadNetwork` standardises."""
        sums = []
        for texts in batches:
            token, early, final = self.inputs(texts)
            early = torch.zeros_like(final) if early is None else early
            x = torch.stack([*map(normalise, (token, early, final)), final]).flatten(1, 2)
            sums.append(torch.stack([x.mean(1), x.square().mean(1)]))
        return torch.stack(sums).mean(0)

    def loss(
        self, network: Network, texts: Texts, own: float, deviation: Tensor, rng: torch.Generator
    ) -> Tensor:
        """Cross-entropy with the model's choices, plus regression on its final state.

        A share `own` of the positions hand the head's own prediction on, as a draft does.
        """
        token, early, final = self.inputs(texts)
        luck = torch.rand(2, *texts["reply"].shape, generator=rng)
        handed = final.clone()
        if own:
            with torch.no_grad():
                chosen = luck[0] < own
                handed[chosen] = network(token, early, _late(final), chosen)
        shared = (texts["tokens"] == texts["tokens"][0]).all(0).cumprod(0).bool()
        wanted = texts["reply"] | (luck[1] < torch.where(shared, 0.05, 0.6))
        predicted = network(token, early, _late(handed), wanted)

        top = texts["top_ids"][wanted].long()
        weights = torch.zeros(len(self.place))  # How many tokens each scored one stands for.
        rest = self.vocabulary[ALWAYS:]
        weights[rest[torch.rand(len(rest), generator=rng) < 1 / THINNING]] = THINNING
        for ids in self.vocabulary[:ALWAYS], top[:, :3], texts["tokens"].long():
            weights[ids] = 1
        ids = weights.nonzero()[:, 0]
        centre = predicted.detach().mean(0)  # Taken apart, or bf16 would round the rest away.
        rows = self._rows(ids)
        logits = F.linear(predicted - centre, rows).float() + (rows * centre).sum(1)
        if cap := self.model.lm_head.cap:
            logits = cap * (logits / cap).tanh()
        logits = logits + weights[ids].log().to(self.device)
        target = texts["top_logprobs"][wanted].float().exp() * (weights[top] == 1)
        target = (1 - HARD) * target / target.sum(1, keepdim=True)
        target[:, 0] += HARD
        columns = torch.searchsorted(ids, top).clamp(max=len(ids) - 1).to(self.device)
        entropy = -(logits.log_softmax(1).gather(1, columns) * target.to(self.device)).sum(1).mean()
        return entropy + REGRESSION * ((predicted - final[wanted]) / deviation).square().mean()

    @torch.no_grad()
    def agreement(self, network: Network, held_out: Iterable[Texts]) -> Tensor:
        """By text and depth: reply positions, and the top-1 and top-4 hits among them."""
        counts = []
        for texts in held_out:
            token, early, final = self.inputs(texts)
            tokens, reply = texts["tokens"][0].long(), texts["reply"][0]
            reply = reply if reply.any() else ~reply
            extra = tokens[self.place[tokens] < 0].unique()
            ids = torch.cat([self.vocabulary, extra])
            rows = torch.cat([self.frequent, self._rows(extra)])
            unseen = ((tokens[:, None] == extra).cumsum(0) == 0)[reply].to(self.device)
            for _ in range(DEPTHS):
                final = network(token, early, _late(final), torch.ones_like(texts["reply"]))[None]
                logits = final[0, reply] @ rows.T
                logits[:, len(self.vocabulary) :].masked_fill_(unseen, -torch.inf)
                hits = ids[logits.topk(4).indices.cpu()] == texts["top_ids"][0, reply, :1]
                counts.append([len(hits), int(hits[:, 0].sum()), int(hits.sum())])
        return torch.tensor(counts).view(-1, DEPTHS, 3)

    def _rows(self, ids: Tensor) -> Tensor:
        rows, rare = self.frequent[self.place[ids]], self.place[ids] < 0
        rows[rare] = self._look_up(self.model.lm_head, ids[rare])
        return rows

    def _look_up(self, matrix: Embedding, ids: Tensor) -> Tensor:
        return torch.from_numpy(matrix[ids.tolist()]).to(self.device)


def standardise(raw: Tensor) -> Tensor:
    """From raw moments to means and deviations. No column is magnified without limit."""
    variance = (raw[1] - raw[0].square()).clamp(min=0)
    return torch.stack([raw[0], (variance + 0.05 * variance.mean(1, keepdim=True) + 1e-4).sqrt()])


def _late(final: Tensor) -> Tensor:
    return F.pad(final, (0, 0, 1, -1))
