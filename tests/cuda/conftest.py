import numpy as np
import pytest

from txl_dist.cli import main


@pytest.fixture(scope="session")
def ids_corpus(tmp_path_factory):
    """Prepares a corpus with a vocabulary of the given size, whose tails are as rare as usual."""

    def prepare(size):
        folder = tmp_path_factory.getbasetemp() / f"ids-{size}"
        if not folder.exists():
            ranks = np.arange(1, size + 1)
            weights = 1 / ranks / np.maximum(ranks / 10_000, 1)
            ids = np.random.default_rng(0).choice(size, 400_000, p=weights / weights.sum())
            np.save(source := folder.with_suffix(".npy"), np.append(ids, size - 1))
            assert main(["prepare", str(source), "--tokenizer=ids", f"--out={folder}"]) == 0
        return folder

    return prepare
