"""Runs replicas of the application on Ray Serve, which routes to them and replaces the dead."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace

from fastapi import FastAPI

from selfspec.errors import SelfspecError, first_line
from selfspec.serving.server import announce, listen
from selfspec.serving.settings import DRAIN_SECONDS, ServerSettings

APPLICATION = "selfspec"
QUIET = {"log_level": "WARNING", "enable_access_log": False}
# Even with its reports off, Ray asks the clouds' metadata addresses where it is running. With a
# proxy that has no host, those requests fail before they are sent.
NO_HTTP = {"http_proxy": "http://", "no_proxy": "", "NO_PROXY": "", "grpc_proxy": ""}


def serve_replicas(
    make_app: Callable[[], FastAPI], settings: ServerSettings, replicas: int, cpus: int
) -> None:
    """On the cluster at RAY_ADDRESS, or else on one of its own. Each replica takes `cpus`."""
    with listen(settings) as listener:  # Ray would be slow to find it busy, and cannot choose one.
        settings = replace(settings, port=listener.getsockname()[1])
    _connect(address := os.environ.get("RAY_ADDRESS"), replicas * cpus)
    from ray import serve

    def start_replica() -> FastAPI:
        if not address:
            _keep_replica_on_loopback()
        return make_app()

    deployment = serve.deployment(
        serve.ingress(start_replica)(),
        name="replica",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus},
        max_ongoing_requests=2 * settings.capacity,  # So the excess gets our 429, not Ray's queue.
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=3,
        logging_config=QUIET,
    )
    serve.start("EveryNode", {"host": settings.host, "port": settings.port}, logging_config=QUIET)
    stop = threading.Event()
    try:
        serve.run(deployment.bind(), name=APPLICATION)
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        announce(settings, settings.port)
        while not stop.wait(1):  # On Windows, Ctrl-C cannot end a wait that has no limit.
            pass
    except RuntimeError as error:
        raise SelfspecError(f"the replicas did not start: {first_line(error)}") from error
    finally:
        serve.delete(APPLICATION)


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


def _keep_replica_on_loopback() -> None:
    """Serve opens a port on all addresses for calls between deployments, with no setting for it."""
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")
