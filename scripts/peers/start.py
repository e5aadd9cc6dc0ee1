"""Times whole processes, from their launch to the first token and to the end of a short reply."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from time import perf_counter

from modes import peer_command
from race import Contender, Race
from results import Outcome
from servers import started

from selfspec.errors import SelfspecError
from selfspec.host.files import model_location
from selfspec.loading.gguf.location import is_gguf

PROMPT = "Why is the sky blue?"
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
name, most, *ids = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
class Streamer(TextStreamer):
    def on_finalized_text(self, text, stream_end=False):
        print(text or " ", end="", flush=True)
inputs = tokenizer.pad({"input_ids": [list(map(int, ids))]}, padding=False, return_tensors="pt")
streamer = Streamer(tokenizer, skip_prompt=True)
model.generate(**inputs, max_new_tokens=int(most), do_sample=False, streamer=streamer)
"""


def measure(race: Race) -> None:
    if race.has(race.run.repeats):
        return
    model, most = model_location(race.run.model), str(race.run.max_new_tokens)
    ours = ["-m", "selfspec.generate", PROMPT, "--model", model, "--device", "cpu"]
    ours += ["--max-new-tokens", most, "--temperature", "0"]
    _process(ours)  # Downloads, compiles and prepares.

    def without(*caches: str) -> Outcome:
        with tempfile.TemporaryDirectory() as empty:
            return _process(ours, **dict.fromkeys(caches, empty))

    contenders: dict[str, Contender] = {
        "selfspec": lambda _: _process(ours),
        "selfspec, a new model": lambda _: without("SELFSPEC_CACHE"),
        "selfspec, a new install": lambda _: without("SELFSPEC_CACHE", "NUMBA_CACHE_DIR"),
    }
    if not is_gguf(model):
        script = ["-c", TRANSFORMERS, model, most, *map(str, race.form.encode(PROMPT))]
        # Or it would ask the Hub for news of each file.
        contenders["transformers"] = lambda _: _process(script, HF_HUB_OFFLINE="1")
    contenders |= {peer: partial(_server, race, peer) for peer in race.peers}
    race.take_turns(contenders, range(race.run.repeats))


def _process(arguments: list[str], **variables: str) -> Outcome:
    began, command = perf_counter(), [sys.executable, *arguments]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | variables
        ) as process,
    ):
        assert process.stdout
        times = [perf_counter() - began for _ in iter(partial(process.stdout.read, 1), b"")]
        if process.wait():
            errors.seek(0)
            raise SelfspecError(f"a contender failed: {errors.read()[-500:]}")
    return {"first_token": times[0], "whole_reply": times[-1]}


def _server(race: Race, peer: str, _: int) -> Outcome:
    """With its default flags, which start soonest."""
    ids, began = race.form.encode(PROMPT), perf_counter()
    with started(peer_command(race, peer)) as server:
        reply = server.reply(ids, max_tokens=race.run.max_new_tokens, temperature=0)
        seconds = perf_counter() - began
    return {"first_token": seconds - reply["decode_seconds"], "whole_reply": seconds}
