"""Finds a peer's best modes, by an audition of the flags that llama.cpp and its forks take.

A peer is offered every fork's flags, and simply does not start with those that it does not know.
"""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from figures import first_token, speed
from race import Race
from results import Outcome
from servers import Server, ServerEnded, started

from selfspec.analysis.turns import race as in_turns
from selfspec.cli import output
from selfspec.host.system import default_threads
from selfspec.loading.gguf.location import locate

# We ask for huge pages for our weights. This gets them for a peer's, unless it maps its file.
HUGE_PAGES = "env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
UNMAPPED = "-lm none", "--no-mmap", "-rtr -mqkv -muge"  # The last also repacks and merges them.
# With and without flash attention, and with no copies of earlier prompts.
KERNELS = [f"-cram 0 -fa {flash} {load}" for load in UNMAPPED for flash in ("on", "off")]
SHARED_CACHE = "-cram 0 -fa on -lm none --kv-unified"
LOOKUPS = [
    "ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
    "ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
    "ngram-mod --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3",
    "ngram-simple:n_max=3,ngram_size_n=2,ngram_size_m=3",
    "ngram-simple:n_max=7,ngram_size_n=3,ngram_size_m=7",
    "suffix:n_max=3,n_min=1,suffix_min_match_len=2",
]
DRAFTS = [
    "draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0.5",
    "draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.75",
    f"draft-simple,{LOOKUPS[1]} --spec-draft-n-max 3 --spec-draft-p-min 0.5",
    "draft:n_max=3,p_min=0.5",
    "draft:n_max=7,p_min=0.75",
    f"{LOOKUPS[4]} --spec-type draft:n_max=3,p_min=0.5",
]
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 3, 200, 48  # The size of an audition.
WORTH_A_MODE = 0.9  # Of the time to the first token, for flags that do not decode fastest.

Ask = Callable[..., Outcome]
Trials = dict[str, list[Outcome]]


def peer_command(race: Race, peer: str, flags: str = "") -> list[Any]:
    run = race.run
    text = max(map(len, race.prompts)) + run.max_new_tokens + 16  # With room for guesses.
    slots = "-np", run.clients, "-c", run.clients * text
    program, file = (*HUGE_PAGES, *race.peers[peer]), locate(run.model)
    return [*program, "-m", file, "-t", default_threads(), *slots, *shlex.split(flags)]


def best_modes(race: Race, peer: str, ask: Ask) -> list[str]:
    """Its fastest flags with and without guessing, and any that read a prompt much faster."""
    clients = race.run.clients

    def fastest(trials: Trials) -> str:
        return max(trials, key=lambda flags: speed(trials[flags], clients))

    if peer not in race.record.auditions:
        plain = _audition(race, peer, ask, KERNELS + [SHARED_CACHE] * (clients > 1))
        drafts = [f"{x} -md {shlex.quote(file)}" for file in race.run.draft_models for x in DRAFTS]
        kinds = [f"{fastest(plain)} --spec-type {x}" for x in LOOKUPS + drafts] if plain else []
        race.record.auditions[peer] = [plain, _audition(race, peer, ask, kinds)]
        race.save()
    plain, guessing = race.record.auditions[peer]
    if not plain:
        output.note(f"{peer} took none of the flags in modes.py, so it runs with its defaults.")
        return [""]
    modes = [fastest(plain), *([fastest(guessing)] if guessing else [])]
    waits = {flags: first_token(outcomes) for flags, outcomes in plain.items()}
    reader = min(waits, key=waits.__getitem__)
    return modes + [reader] * (waits[reader] < WORTH_A_MODE * waits[modes[0]])


def _audition(race: Race, peer: str, ask: Ask, candidates: list[str]) -> Trials:
    prompts = [ids[-PROMPT_TOKENS:] for ids in race.prompts[: max(PROMPTS, race.run.clients)]]
    most = min(NEW_TOKENS, race.run.max_new_tokens)
    with ExitStack() as stack:
        servers: dict[str, Server] = {}
        for flags in candidates:
            with suppress(ServerEnded):
                servers[flags] = stack.enter_context(started(peer_command(race, peer, flags)))
                ask(servers[flags], [prompts[0][:8]], max_tokens=4)  # Warms it up.
        contenders = {flags: partial(ask, x, max_tokens=most) for flags, x in servers.items()}
        return in_turns(contenders, race.by_turn(prompts)) if contenders else {}
