"""A Ray cluster on the loopback address. These run in a process of their own, which holds it."""

import os
import socket
import sys

from selfspec.serving import replicas


def start():
    """Gives this process's id, and the environment for a command that is to use the cluster."""
    replicas._connect(None, cpus=2)
    import ray

    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    return os.getpid(), dict(os.environ)


def stop():
    import ray

    ray.shutdown()


def deploy_another():
    """Gives the port of an application that is not ours."""
    from ray import serve

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Other:
        def __init__(self):
            replicas._keep_replica_on_loopback()

        def __call__(self):
            return {"still": "here"}

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(Other.bind(), name="other", route_prefix="/other")
    return port


def replica_names():
    import ray

    return [x["name"] for x in ray.util.list_named_actors(True) if "SERVE_REPLICA" in x["name"]]


def break_engine(name):
    """Its thread ends at the next step, as it would for a panic in a library written in Rust."""
    import ray

    def in_replica(_):
        from selfspec.engine.engine import Engine

        Engine.step = lambda _: sys.exit()

    ray.get(ray.get_actor(name, namespace="serve").__ray_call__.remote(in_replica))
