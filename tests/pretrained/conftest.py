import pytest

import txl_dist
from tests.support.pretrained import save_pretrained


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """A tiny chat model as `txl import` writes it. Its source lies beside it."""
    folder = tmp_path_factory.mktemp("pretrained")
    save_pretrained(folder / "source")
    txl_dist.import_model(folder / "source", out=folder / "model")
    return folder / "model"
