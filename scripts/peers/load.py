"""Mixed requests from many clients: a fifth are cancelled, and a tenth are malformed.

Each reply must be the one that its request got alone, from a server with no drafts.
"""

import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import psutil
from race import Race
from results import Outcome
from servers import CHAT, COMPLETE, SELFSPEC, Server, events, started
from tqdm import tqdm

from selfspec.errors import SelfspecError

CLIENTS, DISTINCT, READINGS = 12, 200, 10
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
REVIEW = {
    "type": "object",
    "properties": {
        "sentiment": {"enum": ["positive", "negative", "mixed"]},
        "confidence": {"type": "number", "minimum": 0, "maximum": 1},
        "reason": {"type": "string", "maxLength": 120},
    },
    "required": ["sentiment", "confidence", "reason"],
    "additionalProperties": False,
}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "year_of_birth": {"type": "integer", "minimum": 1000, "maximum": 2020},
        "known_for": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "year_of_birth", "known_for"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "file", "parameters": REVIEW}}
RESPONSES_TOOL = {"type": "function", "name": "file", "parameters": REVIEW}
MESSAGES_TOOL = {"name": "file", "input_schema": REVIEW}
FORMAT = {"format": {"type": "json_schema", "name": "person", "schema": PERSON}}
KINDS: list[tuple[str, dict[str, Any]]] = [
    (CHAT, {}),
    (CHAT, {"n": 2, "stop": ["\n\n", " the "]}),
    (CHAT, {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 0.5}),
    (CHAT, {"json_schema": PERSON}),
    (CHAT, {"tools": [TOOL], "tool_choice": "required", "max_tokens": 80}),
    (COMPLETE, {"regex": "( [a-z]+){3,9}[.]", "logit_bias": {"260": -5}}),
    (COMPLETE, {"echo": True, "logprobs": 1}),
    (RESPONSES, {"instructions": "Be brief.", "top_logprobs": 2}),
    (RESPONSES, {"text": FORMAT}),
    (RESPONSES, {"tools": [RESPONSES_TOOL], "tool_choice": "required", "max_output_tokens": 80}),
    (MESSAGES, {"system": "Be brief.", "stop_sequences": ["\n\n", " the "]}),
    (MESSAGES, {"output_config": FORMAT}),
    (MESSAGES, {"tools": [MESSAGES_TOOL], "tool_choice": {"type": "any"}, "max_tokens": 80}),
]
FAULTS: list[Any] = [
    b'{"messages": [', b"[" * 10_000, b"\xff", {"n": 0}, {"temperature": "hot"}, {"best_of": 3},
    {"json_schema": {"not": {}}}, {"logit_bias": {"999999999": 1}}, {"stop": [""]},
    {"messages": [{"role": "user", "content": "word " * 200_000}]}, {"model": "other"},
    {"previous_response_id": "resp_1"}, {"tools": [{"type": "web_search"}]},
]  # fmt: skip
RANDOM_FIELDS = "id", "call_id"


def measure(race: Race) -> None:
    race.take_turns({"load": lambda _: _load(race)}, range(race.run.repeats))
    if wrong := sum(sum(x["outcomes"]["wrong"].values()) for x in race.record.outcomes("load")):
        raise SelfspecError(f"{wrong} requests had the wrong outcome")


def _load(race: Race) -> Outcome:
    """How many requests had each outcome on each route, and the memory at each tenth of the run."""
    serve, count = [*SELFSPEC, "--model", race.run.model], race.run.requests
    texts = [str(entry.prompt)[:300] for entry in race.entries]
    requests = [_request(random.Random(n), texts) for n in range(min(DISTINCT, count))]
    with started([*serve, "--draft", "none"]) as server:
        alone = [_reply(server, *request) for request in tqdm(requests, "Alone")]

    def client(number: int) -> tuple[str, str]:
        rng = random.Random(-number)
        which = rng.randrange(len(requests))
        path, body = requests[which]
        if number % 10 == 0:
            fault = rng.choice(FAULTS)
            bad = fault if isinstance(fault, bytes) else body | fault
            with closing(server.send(path, bad)) as connection:
                return path, "refused" if connection.getresponse().status in (400, 404) else "wrong"
        if number % 5 == 1:
            with closing(server.send(path, body)):
                time.sleep(rng.random())
            return path, "cancelled"
        return path, "the same" if _reply(server, path, body) == alone[which] else "wrong"

    outcomes = {name: Counter[str]() for name in ("the same", "cancelled", "refused", "wrong")}
    memory = []
    with started(serve) as server, ThreadPoolExecutor(CLIENTS) as pool:
        coming = tqdm(pool.map(client, range(count)), "Together", count)
        for done, (path, outcome) in enumerate(coming, 1):
            outcomes[outcome][path] += 1
            if done % max(count // READINGS, 1) == 0:
                memory.append(psutil.Process(server.pid).memory_info().rss / 1e6)
    return {"outcomes": outcomes, "resident_mb": memory}


def _request(rng: random.Random, texts: list[str]) -> tuple[str, dict[str, Any]]:
    (path, own), text = rng.choice(KINDS), rng.choice(texts)
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    body = {limit: rng.randrange(1, 32), "stream": rng.random() < 0.5}
    sampling: Any = rng.choice(
        [{"temperature": 0}, {"temperature": 0.8, "seed": rng.randrange(99)}]
    )
    prompt = {COMPLETE: {"prompt": text}, RESPONSES: {"input": text}}.get(
        path, {"messages": [{"role": "user", "content": text}]}
    )
    return path, body | sampling | prompt | own


def _reply(server: Server, path: str, body: dict[str, Any]) -> dict[Any, Any]:
    """Its parts. Where a stream is cut into events depends on the drafts, so they are joined."""
    found: dict[Any, Any] = {}
    with server.response(path, body) as response:
        for event in events(response) if body["stream"] else [json.load(response)]:
            for key, part in _parts(event):
                found[key] = _joined(found.get(key), part)
    if not found:
        raise SelfspecError(f"a reply of {path} was empty")
    return found


def _parts(event: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """What an event or a whole reply adds to each choice, item or block, and how it ends."""
    match event:
        case {"error": dict(error)}:
            raise SelfspecError(f"a reply failed: {error}")
        case {"choices": choices}:
            yield from ((choice["index"], choice) for choice in choices)
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            yield from _parts(response)
        case {"object": "response", "status": status, "output": items}:
            yield status, items
        case {"output_index": index, "delta": text}:
            yield index, text
        case {"type": "message", "stop_reason": reason, "content": blocks}:
            yield reason, blocks
        case {"type": "content_block_start", "index": index, "content_block": block}:
            yield index, block
        case {"type": "content_block_delta", "index": index, "delta": delta}:
            yield index, {name: x for name, x in delta.items() if name != "type"}
        case {"type": "message_delta", "delta": ending}:
            yield "end", ending


def _joined(earlier: Any, later: Any) -> Any:
    """Without the ids of items and tool calls."""
    if isinstance(later, dict):
        known = earlier or {}
        fixed = {name: x for name, x in later.items() if name not in RANDOM_FIELDS}
        return known | {name: _joined(known.get(name), x) for name, x in fixed.items()}
    if isinstance(later, list):
        return (earlier or []) + [_joined(None, x) for x in later]
    return (earlier or "") + later if isinstance(later, str) else later
