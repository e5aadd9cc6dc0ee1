"""Gives a text the planner and the sources that its draft calls for."""

from selfspec.drafting.grammar import Grammar
from selfspec.drafting.ranked import Ranked
from selfspec.drafting.source import Context, Source, SteppingSource
from selfspec.planning.budget import Budget
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import Draft
from selfspec.planning.ladder import Ladder
from selfspec.planning.planner import ChainPlanner, Planner
from selfspec.planning.tree_planner import TreePlanner


def new_planner(draft: Draft, context: Context, length: int | None, costs: Costs) -> Planner:
    """With a `length`, each draft is a chain of that many tokens."""
    if not draft.drafters and not draft.spec.free:
        return Planner(context)
    free: list[Source] = [Grammar(context)] if context.constraint else []
    free += [new(context) for new in draft.spec.free.values()]
    if length:
        return ChainPlanner(context, free, draft.drafter, length)
    stepping: list[SteppingSource] = [Ranked(context, x) for x in draft.drafters]
    if draft.spec.ladder:
        copy = draft.drafters[0]
        stepping[0] = Ladder(copy, TreePlanner(context, free, stepping[1:], Budget(costs, copy)))
    return TreePlanner(context, free, stepping, Budget(costs, insists=not draft.spec.free))
