"""Drafts that are right for a chosen number of tokens."""

from selfspec.blocks.runner import Runner
from selfspec.engine.engine import Engine
from selfspec.engine.generation import Generation
from selfspec.engine.streams import stream
from selfspec.options import Options
from selfspec.planning.drafts import DraftConfig
from selfspec.planning.planner import Planner
from selfspec.sampling.rules import make_rule
from selfspec.sampling.sampling import Sampling
from selfspec.text.stream import TextStream


class Scripted(Planner):
    """Drafts `length` tokens of `truth`, spoiled from slot `right` on. None drafts nothing."""

    def __init__(self, rule, truth, rights, length):
        super().__init__(rule)
        self.truth, self.rights, self.length, self.round = truth, rights, length, 0

    def plan(self, tree, room, batch_rows):
        right = self.rights[self.round % len(self.rights)]
        self.round += 1
        if right is not None:
            for slot, token in enumerate(self.truth[len(self.tokens) :][: min(self.length, room)]):
                tree.add(slot, token if slot < right else (token + 1) % 256, "lookup")
        yield from ()


def run(
    model,
    prompt,
    count,
    truth=(),
    rights=(None,),
    length=5,
    ends=(),
    stops=(),
    tokenizer=None,
    seed=None,
    **sampling,
):
    rule = make_rule(None, Sampling(**sampling), seed, model.vocabulary)
    planner = Scripted(rule, [*prompt, *truth], rights, length)
    options, text = Options(max_new_tokens=count), TextStream(tokenizer, stops)
    request = Generation(prompt, options, DraftConfig(Runner(model)), planner, ends, text)
    return list(stream(Engine(model), request))
