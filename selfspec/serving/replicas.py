"""Runs replicas of the application on Ray Serve, which routes to them and replaces the dead."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

from fastapi import FastAPI

from selfspec.errors import SelfspecError, first_line
from selfspec.serving.server import announce, listen
from selfspec.serving.settings import DRAIN_SECONDS, ServerSettings

APPLICATION = "selfspec"
QUIET = {"log_level": "WARNING", "enable_access_log": False}
# Even with its reports off, Ray asks the clouds' metadata addresses where it is running. With a
# proxy that has no host, those requests fail before they are sent.
NO_HTTP = {"http_proxy": "http://", "no_proxy": "", "NO_PROXY": "", "grpc_proxy": ""}


class Replica:
    app: FastAPI  # Ray sets it.

    async def check_health(self) -> None:
        """Ray replaces a replica that fails this three times in a row."""
        if not self.app.state.worker.alive:
            raise RuntimeError("the engine has stopped")


def serve_replicas(
    make_app: Callable[[], FastAPI], settings: ServerSettings, replicas: int, cpus: int
) -> None:
    """On the cluster at RAY_ADDRESS, or else on one of its own. Each replica takes `cpus`."""
    _connect(os.environ.get("RAY_ADDRESS"), replicas * cpus)
    from ray import serve

    def start_replica() -> FastAPI:
        _keep_replica_on_loopback()
        return make_app()

    deployment = serve.deployment(
        serve.ingress(start_replica)(Replica),
        name="replica",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus},
        max_ongoing_requests=2 * settings.capacity,  # So the excess gets our 429, not Ray's queue.
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        health_check_period_s=1,
        max_constructor_retry_count=3,
        logging_config=QUIET,
    )
    _claim = _claim_cluster()  # Held until this returns.
    _leave_cluster()  # For an earlier command that was killed.
    stop = threading.Event()
    try:
        port = _start_proxies(settings)
        serve.run(deployment.bind(), name=APPLICATION)
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        announce(settings, port)
        while not stop.wait(1):  # On Windows, Ctrl-C cannot end a wait that has no limit.
            pass
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        raise SelfspecError(f"the replicas did not start: {first_line(error)}") from error
    finally:
        _leave_cluster()


def _connect(address: str | None, cpus: int) -> None:
    """Ray reads its settings as it is imported, so that happens here."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = {}
    if not address:
        for_replicas = {"env_vars": {name: os.environ.get(name, "") for name in NO_HTTP}}
        own = {"num_cpus": cpus, "include_dashboard": False, "runtime_env": for_replicas}
        # Ray runs any code that reaches its ports. This keeps them on the loopback address.
        os.environ.update(NO_HTTP, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(address or "local", logging_level="warning", **own)


def _claim_cluster() -> object:
    """A named actor is a lock that Ray releases when its owner ends, even if that is killed."""
    import ray

    @ray.remote(num_cpus=0)
    class Claim:
        pass

    try:
        return Claim.options(name="claim", namespace=APPLICATION).remote()  # type: ignore[attr-defined]
    except ValueError as error:
        raise SelfspecError("another `selfspec serve` is using this Ray cluster") from error


def _start_proxies(settings: ServerSettings) -> int:
    """Gives their port. A cluster's applications share them, and Ray ignores a new address."""
    from ray import serve

    shared = bool(serve.status().applications)
    # Ray would be slow to find a port busy, and cannot choose one.
    with listen(replace(settings, port=0) if shared else settings) as listener:
        port = listener.getsockname()[1]
    serve.start("EveryNode", {"host": settings.host, "port": port}, logging_config=QUIET)
    actual = serve.context._get_global_client().http_config
    if actual.host != settings.host or settings.port not in (0, actual.port):
        raise SelfspecError(
            "the other applications on this Ray cluster have fixed its address; give "
            f"--host {actual.host} --port {actual.port}, or use another cluster"
        )
    return int(actual.port)


def _leave_cluster() -> None:
    """Drains our replicas, and closes the port unless another application needs it."""
    from ray import serve

    while APPLICATION in serve.status().applications:
        with suppress(TimeoutError):  # Ray waits a minute at most, and a drain may take longer.
            serve.delete(APPLICATION)
    if os.environ.get("RAY_ADDRESS") and not serve.status().applications:
        serve.shutdown()  # A Ray of our own ends with us, and more quietly.


def _keep_replica_on_loopback() -> None:
    """Serve opens a port on all addresses for calls between deployments, with no setting for it."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    if ip_address(get_node_ip_address()).is_loopback:
        replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")
