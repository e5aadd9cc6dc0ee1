"""Replicas on a Ray of their own, and on a cluster that is already running."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import openai
import psutil
import pytest
import ray_cluster
import served

import selfspec
from selfspec.serving import replicas
from selfspec.serving.settings import ServerSettings

pytest.importorskip("ray", reason="it needs the extra `ray`")


def finishes(stream):
    with suppress(openai.APIError):
        return [event.choices[0].finish_reason for event in stream].count("length") == 2
    return False


def test_replicas_agree_and_killing_one_loses_only_its_requests(tmp_path, folder):
    sampled = dict(temperature=1, seed=1)
    (template := tmp_path / "template.jinja").write_text("Said: {{ messages[-1].content }}")
    text = selfspec.load(folder).generate("Said: Hi", raw=True, max_new_tokens=16, **sampled).text
    environment = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
    flags = "--model", folder, "--replicas", 2, "--threads", 1, "--draft", "none"
    flags += "--chat-template", template
    with served.command(tmp_path / "log", *flags, env=environment) as (process, server):
        template.unlink()  # A replica that starts later must not need it.

        def reply(_):
            return server.chat(max_tokens=16, **sampled).choices[0].message.content

        family = psutil.Process(process.pid).children(recursive=True)
        listening = [
            y.laddr.ip for x in family for y in x.net_connections() if y.status == "LISTEN"
        ]
        assert all(ip_address(x.removeprefix("::ffff:")).is_loopback for x in listening)
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(reply, range(24))) == {text}
        assert server.send("/").getresponse().status == 200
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


class Cluster:
    def __init__(self, holder):
        self.holder = holder
        self.pid, self.environment = self.run(ray_cluster.start)

    def run(self, function, *arguments):
        """In the process that holds the cluster."""
        return self.holder.submit(function, *arguments).result(120)

    def hosts_on(self, port):
        found = set()
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found |= {x.laddr for x in process.net_connections() if x.status == "LISTEN"}
        assert all(ip_address(x.ip.removeprefix("::ffff:")).is_loopback for x in found)
        return {x.ip for x in found if x.port == port}


@pytest.fixture(scope="module")
def cluster():
    if sys.platform != "linux":
        pytest.skip("it needs a second loopback address")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as holder:
        yield Cluster(holder)
        holder.submit(ray_cluster.stop).result()


def test_a_cluster_takes_one_server_at_a_time_at_its_own_address_and_replaces_a_dead_engine(
    cluster, folder, tmp_path
):
    flags = "--model", folder, "--replicas", 1, "--threads", 1, "--draft", "none"
    start = partial(served.command, tmp_path / "log", *flags, env=cluster.environment)
    with start("--host", "127.0.0.2") as (process, server):
        with pytest.raises(selfspec.SelfspecError, match="another `selfspec serve`"):
            cluster.run(replicas._claim_cluster)
        process.kill()
    port = server.port
    assert cluster.hosts_on(port) == {"127.0.0.2"}
    with start("--port", port) as (process, server):
        assert cluster.hosts_on(port) == {"127.0.0.1"} and server.chat(max_tokens=1)

        (broken,) = cluster.run(ray_cluster.replica_names)
        cluster.run(ray_cluster.break_engine, broken)
        with pytest.raises(openai.InternalServerError, match="engine has stopped"):
            server.chat(max_tokens=1)
        served.until(lambda: broken not in cluster.run(ray_cluster.replica_names))
        assert server.chat(max_tokens=1)
    assert process.returncode == 0 and not cluster.hosts_on(port)


def test_other_applications_keep_running_and_fix_the_address(cluster):
    port = cluster.run(ray_cluster.deploy_another)

    def start(*address):
        return cluster.run(replicas._start_proxies, ServerSettings("tiny", *address))

    assert start("127.0.0.1", port) == start("127.0.0.1", 0) == port
    for address in ("127.0.0.2", port), ("127.0.0.1", port - 1):
        with pytest.raises(selfspec.SelfspecError, match=f"--host 127.0.0.1 --port {port}"):
            start(*address)
    cluster.run(replicas._leave_cluster)
    assert served.Server(port).ask("/other") == (200, {"still": "here"})
