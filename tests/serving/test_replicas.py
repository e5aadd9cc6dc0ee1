"""Two replicas on a Ray cluster of their own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

import openai
import psutil
import pytest
import served

import selfspec

pytest.importorskip("ray", reason="it needs the extra `ray`")


def finishes(stream):
    with suppress(openai.APIError):
        return [event.choices[0].finish_reason for event in stream].count("length") == 2
    return False


def test_replicas_agree_and_killing_one_loses_only_its_requests(tmp_path, folder):
    sampled = dict(temperature=1, seed=1)
    text = selfspec.load(folder).generate(served.HI, max_new_tokens=16, **sampled).text
    environment = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
    flags = "--model", folder, "--replicas", 2, "--threads", 1, "--draft", "none"
    with served.command(tmp_path / "log", *flags, env=environment) as (process, server):

        def reply(_):
            return server.chat(max_tokens=16, **sampled).choices[0].message.content

        family = psutil.Process(process.pid).children(recursive=True)
        listening = [
            y.laddr.ip for x in family for y in x.net_connections() if y.status == "LISTEN"
        ]
        assert all(ip_address(x.removeprefix("::ffff:")).is_loopback for x in listening)
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(reply, range(24))) == {text}
        assert server.ask("/health", Host="page.example")[0] == 403

        victim, _ = (x for x in family if "ServeReplica" in "".join(x.cmdline()))
        streams = [server.chat(max_tokens=990, n=2, stream=True) for _ in range(8)]
        victim.kill()
        assert [reply(n) for n in range(6)] == [text] * 6
        assert 0 < sum(map(finishes, streams)) < 8

        last = server.chat(max_tokens=990, n=2, stream=True)
        process.send_signal(signal.SIGTERM)
        assert finishes(last) and process.wait(120) == 0
    served.until(lambda: not any(x.is_running() and x.status() != "zombie" for x in family))
