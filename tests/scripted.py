"""Drafts that are right for a chosen number of tokens."""

from selfspec.blocks.runner import Runner
from selfspec.drafting.source import Context
from selfspec.engine.engine import Engine
from selfspec.engine.generation import Generation
from selfspec.engine.streams import stream
from selfspec.options import Options
from selfspec.planning.drafts import Draft, DraftSpec
from selfspec.planning.planner import Planner
from selfspec.sampling.rules import make_rule
from selfspec.sampling.sampling import Sampling
from selfspec.text.stream import TextStream


class Scripted(Planner):
    """Drafts `length` tokens of `truth`, spoiled from slot `right` on. None drafts nothing."""

    def __init__(self, context, truth, rights, length):
        super().__init__(context)
        self.truth, self.rights, self.length, self.round = truth, rights, length, 0

    def plan(self, tree):
        right = self.rights[self.round % len(self.rights)]
        self.round += 1
        if right is not None:
            node, ahead = tree.root, self.truth[len(self.context.tokens) :]
            for slot, token in enumerate(ahead[: min(self.length, tree.room)]):
                node.children = [node.child(token if slot < right else (token + 1) % 256, "lookup")]
                tree.place(node := node.children[0])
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
    planner = Scripted(Context(list(prompt), rule, ends), [*prompt, *truth], rights, length)
    options, text = Options(max_new_tokens=count), TextStream(tokenizer, stops)
    request = Generation(Draft(Runner(model), DraftSpec({})), planner, options, text)
    return list(stream(Engine(model), request))
