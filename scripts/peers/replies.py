"""Times replies. Each contender is a server of its own, and the same client times them all."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

from figures import replies
from modes import best_modes, peer_command
from plan import Run
from race import Contender, Race
from results import AUTO, PLAIN, Outcome
from servers import SELFSPEC, Server, started

from selfspec.errors import SelfspecError
from selfspec.prompt_file import read_prompts


def measure(race: Race) -> None:
    run, tasks = race.run, race.by_turn(race.prompts)
    for repeat in range(run.repeats):  # Each has new servers, which know none of the prompts.
        if not race.has((repeat + 1) * len(tasks)):
            with ExitStack() as stack:
                race.take_turns(_contenders(race, stack), tasks, repeat * len(tasks))
    plain = [x["digest"] for x in replies(race.record.outcomes(PLAIN))]
    for name in AUTO, *run.also:
        if [x["digest"] for x in replies(race.record.outcomes(name))] != plain:
            raise SelfspecError(f"in {race.name}, {name} did not give plain decoding's text")


def _contenders(race: Race, stack: ExitStack) -> dict[str, Contender]:
    run = race.run
    earlier = race.encode(read_prompts(run.after)) if run.after else []
    if any(ids in race.prompts for ids in earlier):
        raise SelfspecError(f"{run.after} has a prompt that is also timed")
    ask = partial(_ask, run)
    serve = [*SELFSPEC, "--model", run.model]
    with started(serve):
        pass  # A model's first load takes more memory, since it is checked against transformers.

    own_flags = {AUTO: "", PLAIN: "--draft none"} | run.also
    commands = {name: [*serve, *shlex.split(x)] for name, x in own_flags.items()}
    if race.checkout:
        other = ["env", f"PYTHONPATH={race.checkout}", "PYTHONSAFEPATH=1", *serve]
        commands["other checkout"] = other
        commands["other checkout, plain"] = [*other, "--draft", "none"]
    for peer in race.peers:
        for flags in best_modes(race, peer, ask):
            commands[f"{peer}: {flags}"] = peer_command(race, peer, flags)

    contenders: dict[str, Contender] = {}
    for name, command in commands.items():
        server = stack.enter_context(started(command))
        ask(server, [race.form.tokenize("Once upon a time")], max_tokens=16)  # Warms it up.
        ask(server, earlier)
        contenders[name] = partial(ask, server)
    if run.in_process:
        from in_process import in_process

        contenders |= in_process(run)
    return contenders


def _ask(run: Run, server: Server, prompts: list[list[int]], **fields: Any) -> Outcome:
    """Each client sends its next prompt when its last reply has ended."""
    fields = {"max_tokens": run.max_new_tokens, "temperature": run.temperature, "seed": 0} | fields
    if run.after:
        fields["cache_salt"] = "timed"  # Our lookup learns only from the requests that have one.
    with ThreadPoolExecutor(run.clients) as pool:
        began = perf_counter()
        found = list(pool.map(partial(server.reply, **fields), prompts))
        return {"replies": found, "seconds": perf_counter() - began, "peak_mb": server.peak_mb()}
