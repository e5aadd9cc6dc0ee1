"""How long a heavy request holds up another client's stream."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle, islice, pairwise
from threading import Event
from time import perf_counter
from typing import Any

from race import Race
from results import Outcome
from servers import CHAT, COMPLETE, SELFSPEC, Server, events, started

LONG_PROMPT = 2048  # Tokens, or half of the model's context if that is less.
LARGE_BODY = 4_000_000  # Bytes.
Request = tuple[str, dict[str, Any]]


def measure(race: Race) -> None:
    """The first request is an ordinary one, with a prompt as long as any other that is read."""
    if race.has(race.run.repeats):
        return
    length = min(LONG_PROMPT, race.form.max_positions // 2)
    long = list(islice(cycle(token for ids in race.prompts for token in ids), length))
    requests = {f"a prompt of {length:,} tokens": (COMPLETE, {"prompt": long, "max_tokens": 1})}
    requests |= _heavy_requests(long, race.form.vocabulary)
    with started([*SELFSPEC, "--model", race.run.model]) as server:
        server.reply(race.prompts[0], max_tokens=16)
        contenders = {name: partial(_beside, server, *x) for name, x in requests.items()}
        race.take_turns(contenders, range(race.run.repeats))


def _heavy_requests(long: list[int], vocabulary: int) -> dict[str, Request]:
    """Fifteen choices fill the batch. A prompt that is too long is refused after all the work."""

    def complete(prompt: Any = "Hi", n: int = 15, most: int = 40, **more: Any) -> Request:
        return COMPLETE, {"prompt": prompt, "n": n, "max_tokens": most, "seed": 1} | more

    def chat(content: str, count: int = 1) -> Request:
        roles = islice(cycle(["user", "assistant"]), count)
        return CHAT, {"messages": [{"role": x, "content": content} for x in roles], "max_tokens": 1}

    bias = {str(token): token % 7 for token in range(min(vocabulary, LARGE_BODY // 16))}
    sampling = dict(temperature=2, top_p=0.999, repetition_penalty=1.1, frequency_penalty=0.1)
    lists = [{"type": "array", "items": {"type": "string", "maxLength": x}} for x in range(5, 305)]
    stops = [f"{'a' * 254}{number:02}" for number in range(16)]
    return {
        "20,000 forced bytes": complete(regex="[0-9]{3}c{20000}"),
        "a million forced bytes": complete(regex="[0-9]{3}((ab ){1000}){333}"),
        "4,000 forced bytes": complete(regex="[0-9]{3}(ab ){1333}"),
        "slow masks": complete(json_schema={"anyOf": lists}),
        "4 MB of text": complete("1" * LARGE_BODY, n=1),
        "4 MB of markers": chat("<|endoftext|><|end_of_text|></s>" * (LARGE_BODY // 32)),
        "4 MB of short messages": chat("Hi", LARGE_BODY // 40 + 1),
        "128 long prompts": complete([long] * 128, n=1, most=1),
        "a long prompt, 15 choices": complete(long, most=8, user="someone"),
        "a repetitive prompt": complete(long[:2] * (len(long) // 2), temperature=0),
        "a scored echo": complete(long[:200], most=0, echo=True, logprobs=20),
        "sampling, 128 choices": complete(n=128, most=8, logprobs=20, **sampling),
        "a bias on every token": complete(logit_bias=bias),
        "long stop strings": complete(regex="a{999}", stop=stops),
    }


def _beside(server: Server, path: str, body: dict[str, Any], _: int) -> Outcome:
    """The request's status, and the longest pause of a stream meanwhile."""
    data, flowing, done = json.dumps(body).encode(), Event(), Event()
    with ThreadPoolExecutor(1) as pool:
        pause = pool.submit(_longest_pause, server, flowing, done)
        pause.add_done_callback(lambda _: flowing.set())
        try:
            flowing.wait()
            with closing(server.send(path, data)) as connection:
                response = connection.getresponse()
                response.read()
        finally:
            done.set()
    return {"status": response.status, "pause": pause.result()}


def _longest_pause(server: Server, flowing: Event, done: Event) -> float:
    """With `logprobs`, a token makes an event even if it has no text."""
    body = {"prompt": "Once", "temperature": 0, "stream": True, "ignore_eos": True, "logprobs": 0}
    body["max_tokens"] = 4096  # With no limit, it could have all the memory set aside for it.
    longest = 0.0
    while True:
        with server.response(COMPLETE, body) as response:
            for earlier, later in pairwise(perf_counter() for _ in events(response)):
                longest = max(longest, later - earlier)
                flowing.set()
                if done.is_set():
                    return longest
