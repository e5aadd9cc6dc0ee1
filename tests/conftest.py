import os
import signal

import gpu  # First, before anything imports Triton.
import mock_hub
import pytest
import tiny
from hypothesis import settings

from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading import devices

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SELFSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A background job ignores it, and so would the processes that it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch, fresh_cache):
    yield from mock_hub.running(tmp_path / "hub", monkeypatch)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny dense chat model on disk."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def smol():
    return tiny.load(tiny.SMOL)


@pytest.fixture
def torch_backend(monkeypatch):
    """Models run on the backend of a GPU, in their own dtype."""
    monkeypatch.setattr(
        devices, "backend_for", lambda device, dtype, **_: TorchBackend(device, dtype)
    )


@pytest.fixture
def triton_backend(monkeypatch):
    """Models run on our kernels for a GPU, in their own dtype."""
    backend = pytest.importorskip("selfspec.kernels.gpu.backend").TritonBackend
    monkeypatch.setattr(devices, "backend_for", lambda _, dtype, **__: backend(gpu.DEVICE, dtype))
