import itertools
import os
import sys
from pathlib import Path
from unittest import mock

from txl_dist import console

# Before torch loads: tests run side by side, and exact comparisons need one order of summation.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

# `pytest -m gpu` runs on the GPU, and `make test-cuda` on a simulated one. Any other selection sees
# none, and interprets the kernels.
if ("-m", "gpu") in itertools.pairwise(sys.argv):
    os.environ["TXL_TEST_GPU"] = "1"
if "SIMULATED_GPUS" not in os.environ:
    collect_ignore = ["cuda"]
if not {"TXL_TEST_GPU", "SIMULATED_GPUS"} & os.environ.keys():
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import pytest
import torch
from hypothesis import settings

from tests.support import samples

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and `make test-gpu`"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    if "SIMULATED_GPUS" not in os.environ:  # the simulated device has its own
        os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.kernel),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def kernel_device(request):
    """On the CPU, Triton's interpreter runs the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_logging():
    console.log_to_stderr()
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """A prepared word-level corpus."""
    return samples.prepared(tmp_path_factory.mktemp("words"), "word")


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    """The same text, prepared as bytes."""
    return samples.prepared(tmp_path_factory.mktemp("letters"), "byte")


@pytest.fixture(scope="session")
def corpora():
    """Real text, which cannot be redistributed with the project."""
    if not (folder := os.environ.get("TXL_TEST_CORPORA")):
        pytest.skip("no real corpora here: set TXL_TEST_CORPORA (see docs/contributing.md)")
    return Path(folder).absolute()


@pytest.fixture
def txl(capsys):
    """Runs a command in this process, and gives its status and what it printed."""
    from tests.support.ranks import Outcome
    from txl_dist.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            with mock.patch.dict(os.environ):  # a command sets variables for its own process
                status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return Outcome([status], *capsys.readouterr())

    return run


@pytest.fixture
def site(monkeypatch, tmp_path):
    """A local web server, with a fresh download cache and no pauses between tries."""
    from tests.support.server import serving
    from txl_dist.data import connections

    monkeypatch.setattr(connections, "RETRY", connections.RETRY.new(backoff_factor=0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving() as server:
        yield server
