"""What a pass costs by its rows, as `selfspec bench --passes` measures it."""

from race import Race

from selfspec.analysis.passes import measure_passes
from selfspec.loading.opening import open_checkpoint
from selfspec.pipeline import Pipeline

CONTEXT = 200


def measure(race: Race) -> None:
    if not race.has(race.run.repeats):
        pipeline = Pipeline.open(open_checkpoint(race.run.model, "cpu"))
        contenders = {"passes": lambda _: measure_passes(pipeline, CONTEXT)}
        race.take_turns(contenders, range(race.run.repeats))
