"""One client of the server: its speed beside the library's, or its pauses beside heavy requests."""

import json
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle, islice, pairwise
from threading import Event
from time import perf_counter
from typing import Any

from prompts import selection
from ratios import ratio
from servers import CHAT, COMPLETE, SELFSPEC, Server, events, started

import selfspec
from selfspec.analysis.turns import race
from selfspec.cli import output
from selfspec.loading.opening import open_checkpoint
from selfspec.text.prompts import PromptFormat

LONG_PROMPT = 2048  # Tokens, or half of the model's context if that is less.
LARGE_BODY = 4_000_000  # Bytes.
ALLOWANCE = 0.5  # Seconds that a pause may last beyond a prompt's chunk.
Request = tuple[str, dict[str, Any]]


def main(args: Namespace) -> None:
    form = open_checkpoint(args.model).prompts
    prompts = selection(form, args.prompts, args.limit, args.longest)
    if args.pauses:
        return _print_pauses(args.model, form, prompts)
    seconds: dict[str, list[float]] = {"library": [], "server": []}
    for turn in range(args.turns):  # Each has new engines, which so remember none of the prompts.
        for name, took in _turn(args, [form.tokenize("Once upon a time"), *prompts], turn).items():
            seconds[name].append(took)
    print(f"The server's speed is {ratio(seconds['library'], seconds['server'])} the library's.")


def _turn(args: Namespace, prompts: list[list[int]], turn: int) -> dict[str, float]:
    """The first prompt is a warm-up."""
    decoder = selfspec.load(args.model, max_new_tokens=args.max_new_tokens, temperature=0)
    with started([*SELFSPEC, "--model", args.model]) as server:

        def library(ids: list[int]) -> tuple[str, float]:
            decoder._pipeline.engine.store.clear()  # The server keeps none for a nameless client.
            began = perf_counter()
            return decoder.generate(ids).text, perf_counter() - began

        def client(ids: list[int]) -> tuple[str, float]:
            began = perf_counter()
            return server.stream(ids, args.max_new_tokens).text, perf_counter() - began

        runs = race({"library": library, "server": client}, prompts, True, turn)
    if [text for text, _ in runs["library"]] != [text for text, _ in runs["server"]]:
        raise selfspec.SelfspecError("the server's replies are not the library's")
    return {name: sum(took for _, took in found[1:]) for name, found in runs.items()}


def _print_pauses(model: str, form: PromptFormat, prompts: list[list[int]]) -> None:
    """A chunk's time is the longest pause beside a prompt as long as any other that is read."""
    length = min(LONG_PROMPT, form.max_positions // 2)
    long = list(islice(cycle(token for ids in prompts for token in ids), length))
    rows = [("beside", "status", "seconds", "longest pause, s", "beyond a chunk, s")]
    with started([*SELFSPEC, "--model", model]) as server:
        server.stream(prompts[0], 16)
        *_, chunk = _beside(server, COMPLETE, {"prompt": long, "max_tokens": 1})
        for name, (path, body) in _heavy_requests(long, form.vocabulary).items():
            status, seconds, pause = _beside(server, path, body)
            beyond = f"{pause - chunk:+.2f}" + " TOO LONG" * (pause > chunk + ALLOWANCE)
            rows.append((name, str(status), f"{seconds:.1f}", f"{pause:.2f}", beyond))
    output.table(rows)
    print(f"\nA chunk of a prompt of {length} tokens takes {chunk:.2f} s.")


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


def _beside(server: Server, path: str, body: dict[str, Any]) -> tuple[int, float, float]:
    """The request's status and seconds, and the longest pause of a stream meanwhile."""
    data, flowing, done = json.dumps(body).encode(), Event(), Event()
    with ThreadPoolExecutor(1) as pool:
        pause = pool.submit(_longest_pause, server, flowing, done)
        pause.add_done_callback(lambda _: flowing.set())
        try:
            flowing.wait()
            began = perf_counter()
            with closing(server.send(path, data)) as connection:
                response = connection.getresponse()
                response.read()
            seconds = perf_counter() - began
        finally:
            done.set()
    return response.status, seconds, pause.result()


def _longest_pause(server: Server, flowing: Event, done: Event) -> float:
    """With `logprobs`, a token makes an event even if it has no text."""
    body = {"prompt": "Once", "temperature": 0, "stream": True, "ignore_eos": True, "logprobs": 0}
    body["max_tokens"] = 4096  # With no limit, it could have all the memory set aside for it.
    longest = 0.0
    while True:
        with closing(server.send(COMPLETE, body)) as connection:
            if (response := connection.getresponse()).status != 200:
                raise selfspec.SelfspecError(f"status {response.status}: {response.read()!r}")
            for earlier, later in pairwise(perf_counter() for _ in events(response)):
                longest = max(longest, later - earlier)
                flowing.set()
                if done.is_set():
                    return longest
