"""Serve OpenAI's and Anthropic's APIs."""

import gc
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from selfspec.cli import flags, output
from selfspec.errors import SelfspecError
from selfspec.host.system import default_threads
from selfspec.options import Options, check_number
from selfspec.serving.settings import MAX_QUEUE, ServerSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

KEY = "SELFSPEC_API_KEY"
MAX_NEW_TOKENS = 2048  # Memory is set aside for a reply's limit, so the default is not the context.
EXTRAS = {"serve": ("fastapi", "prometheus_client", "uvicorn"), "ray": ("fastapi", "ray")}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default=ServerSettings.host, help="address to listen on (default: %(default)s)")
    add(
        "--port",
        type=int,
        default=ServerSettings.port,
        help="default: %(default)s; 0 takes a free one",
    )
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"what clients must send; repeat it for each tenant (default: the lines of ${KEY})",
    )
    add(
        "--served-model-name", metavar="NAME", help="what clients call the model (default: --model)"
    )
    add("--allow-host", action="append", metavar="NAME", help="another name for this machine")
    add("--allow-origin", action="append", metavar="URL", help="a web site that may use the server")
    flags.add_batch_size(add)
    add(
        "--max-queue",
        type=int,
        default=MAX_QUEUE,
        metavar="N",
        help="replies that may wait for a place (default: %(default)s)",
    )
    add("--replicas", type=int, metavar="N", help="run this many servers on Ray, behind one port")
    flags.add_model(parser)
    flags.add_prompting(parser, MAX_NEW_TOKENS, file=False)
    flags.add_drafting(parser)
    flags.add_sampling(parser)
    flags.add_structure(parser)


def run(args: Namespace) -> None:
    options = flags.options(args)
    settings = _settings(args, options)
    check_number("replicas", args.replicas, 1, whole=True)
    if args.replicas is None:
        _require("serve")
        from selfspec.serving.server import serve

        return serve(partial(_app, args, settings), settings)
    _require("ray")
    from selfspec.kernels.cpu import precompile
    from selfspec.serving.replicas import serve_replicas

    flags.open_checkpoint(args, options)  # A fault is clearer here than in a replica's log.
    precompile.finish()  # Or every replica would compile the same kernels.
    args.threads = args.threads or max(default_threads() // args.replicas, 1)
    serve_replicas(partial(_replica, args, settings), settings, args.replicas, args.threads)


def _settings(args: Namespace, options: Options) -> ServerSettings:
    check_number("port", args.port, 0, 65535, whole=True)
    check_number("max_queue", args.max_queue, 0, whole=True)
    keys = args.api_key or (os.environ[KEY].strip().split("\n") if KEY in os.environ else [])
    if not all(key.strip() for key in keys):
        raise SelfspecError(f"an API key is empty; give one, or leave out --api-key and {KEY}")
    return ServerSettings(
        args.served_model_name or args.model, args.host, args.port, tuple(map(str.strip, keys)),
        options.batch_size + args.max_queue, tuple(args.allow_host or ()),
        tuple(args.allow_origin or ()),
    )  # fmt: skip


def _require(extra: str) -> None:
    if not all(map(find_spec, EXTRAS[extra])):
        raise SelfspecError(f"this needs selfspec[{extra}]; in the clone, pip install '.[{extra}]'")


def _replica(args: Namespace, settings: ServerSettings) -> "FastAPI":
    """It has a process of its own, whose standard error Ray passes on."""
    log = logging.getLogger("selfspec.serving")
    log.addHandler(output.Notes())
    log.setLevel(logging.INFO)
    log.propagate = False
    return _app(args, settings)


def _app(args: Namespace, settings: ServerSettings) -> "FastAPI":
    """The model is loaded in a thread that then ends, and takes its OpenMP workers with it.

    If they stayed, GNU OpenMP would count more workers than cores. The engine's own would then
    sleep between kernels, and waking them is slow.
    """
    from selfspec.serving.app import make_app

    options = flags.options(args)
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(lambda: flags.start(args, flags.open_checkpoint(args, options), options))
        try:
            pipeline = load.result()
        except KeyboardInterrupt:
            os._exit(130)  # The thread cannot be interrupted, and Python would wait for it.
    gc.collect()
    gc.freeze()  # Or each full collection would stop every stream to go over what the load left.
    # Each kernel gives up Python's lock, and waits this long for a thread that renders a template.
    sys.setswitchinterval(0.001)
    return make_app(pipeline, settings)
