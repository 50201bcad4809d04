import shutil

import pytest

from tests.support.ranks import train
from tests.support.samples import tiny_run
from txl_dist.checkpoint.run_dir import RunDir


@pytest.fixture(scope="session")
def straight(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    train(2, tiny_run(words, folder)).ok()
    return folder


@pytest.fixture(scope="session")
def half_done(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    train(2, tiny_run(words, folder, "train.stop_at=6", "checkpoint.every=3")).ok()
    return folder


@pytest.fixture
def stopped(half_done, tmp_path):
    return shutil.copytree(half_done, tmp_path / "run")


@pytest.fixture
def run_dir(tmp_path):
    with (folder := RunDir(tmp_path)).claimed():
        yield folder
