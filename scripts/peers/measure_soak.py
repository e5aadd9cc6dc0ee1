"""Mixed requests from many clients: a fifth are cancelled, and a tenth are malformed.

Each reply must be the one that its request got alone, from a server with no drafts.
"""

import json
import random
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import psutil
from measure_schemas import CASES
from servers import SELFSPEC, Server, events, started
from tqdm import tqdm

from selfspec.cli import output
from selfspec.errors import SelfspecError
from selfspec.prompt_file import read_prompts

CLIENTS, DISTINCT, READINGS = 12, 200, 10
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "file", "parameters": CASES["review"]["schema"]}}
KINDS: list[tuple[str, dict[str, Any]]] = [
    (CHAT, {}),
    (CHAT, {"n": 2, "stop": ["\n\n", " the "]}),
    (CHAT, {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 0.5}),
    (CHAT, {"json_schema": CASES["person"]["schema"]}),
    (CHAT, {"tools": [TOOL], "tool_choice": "required", "max_tokens": 80}),
    (COMPLETE, {"regex": "( [a-z]+){3,9}[.]", "logit_bias": {"260": -5}}),
    (COMPLETE, {"echo": True, "logprobs": 1}),
]
FAULTS: list[Any] = [
    b'{"messages": [', b"[" * 10_000, b"\xff", {"n": 0}, {"temperature": "hot"}, {"best_of": 3},
    {"json_schema": {"not": {}}}, {"logit_bias": {"999999999": 1}}, {"stop": [""]},
    {"messages": [{"role": "user", "content": "word " * 200_000}]}, {"model": "other"},
]  # fmt: skip


def main(args: Namespace) -> None:
    texts = [str(entry.prompt)[:300] for entry in read_prompts(args.prompts)]
    requests = [_request(random.Random(n), texts) for n in range(min(DISTINCT, args.requests))]
    with started([*SELFSPEC, "--model", args.model, "--draft", "none"]) as server:
        alone = [_reply(server, *request) for request in tqdm(requests, "Alone")]

    def client(number: int) -> str:
        rng = random.Random(-number)
        path, body = requests[which := rng.randrange(len(requests))]
        if number % 10 == 0:
            fault = rng.choice(FAULTS)
            bad = fault if isinstance(fault, bytes) else body | fault
            with closing(server.send(path, bad)) as connection:
                return "refused" if connection.getresponse().status in (400, 404) else "WRONG"
        if number % 5 == 1:
            with closing(server.send(path, body)):
                time.sleep(rng.random())
            return "cancelled"
        return "the same" if _reply(server, path, body) == alone[which] else "WRONG"

    outcomes, memory = Counter[str](), []
    with started([*SELFSPEC, "--model", args.model]) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for outcome in tqdm(pool.map(client, range(args.requests)), "Together", args.requests):
            outcomes[outcome] += 1
            if outcomes.total() % max(args.requests // READINGS, 1) == 0:
                memory.append(psutil.Process(server.pid).memory_info().rss // 10**6)
    output.table([("outcome", "requests"), *outcomes.items()])
    print("\nResident MB, at each tenth of the run:", *memory)
    if outcomes["WRONG"]:
        raise SelfspecError(f"{outcomes['WRONG']} requests had the wrong outcome")


def _request(rng: random.Random, texts: list[str]) -> tuple[str, dict[str, Any]]:
    (path, own), text = rng.choice(KINDS), rng.choice(texts)
    body = {"max_tokens": rng.randrange(1, 32), "stream": rng.random() < 0.5}
    sampling: Any = rng.choice(
        [{"temperature": 0}, {"temperature": 0.8, "seed": rng.randrange(99)}]
    )
    prompt = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    return path, body | sampling | prompt | own


def _reply(server: Server, path: str, body: dict[str, Any]) -> dict[int, Any]:
    """Its choices. Where a stream is cut into events depends on the drafts, so they are joined."""
    found: dict[int, Any] = {}
    with closing(server.send(path, body)) as connection:
        if (response := connection.getresponse()).status != 200:
            raise SelfspecError(f"status {response.status}: {response.read()!r}")
        for event in events(response) if body["stream"] else [json.load(response)]:
            for choice in event["choices"]:
                found[choice["index"]] = _joined(found.get(choice["index"]), choice)
    return found


def _joined(earlier: Any, later: Any) -> Any:
    """Without the ids of tool calls, which are random."""
    if isinstance(later, dict):
        known = earlier or {}
        return known | {k: _joined(known.get(k), x) for k, x in later.items() if k != "id"}
    if isinstance(later, list):
        return (earlier or []) + [_joined(None, x) for x in later]
    return (earlier or "") + later if isinstance(later, str) else later
