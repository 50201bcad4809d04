"""Writes each token's loss in text order, though lanes and ranks finish them out of order."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from txl_dist import files
from txl_dist.cluster.group import Group
from txl_dist.data.corpus import Tokens
from txl_dist.data.places import Places
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError
from txl_dist.inference.evaluate import Recorder

BLOCK = 1 << 16
FIRST_BYTES = b'{"token": '


@contextmanager
def per_token_file(
    path: Path, text: Tokens, tokenizer: Tokenizer, group: Group
) -> Iterator[Recorder]:
    """Each rank fills its own places in a sparse file of floats; rank 0 then adds the files up."""
    group.run_on_rank0(lambda: _check_replaceable(path))
    path = path.resolve()  # so that a link's target is replaced, and not the link
    scratch = group.run_on_rank0(lambda: _scratch_beside(path))
    try:
        with group.sync_errors():
            descriptor = os.open(scratch / str(group.rank), os.O_WRONLY | os.O_CREAT)
        with os.fdopen(descriptor, "wb", buffering=0) as own:
            own.truncate(4 * len(text))
            yield lambda offset, losses: os.pwrite(descriptor, losses.tobytes(), 4 * offset)
        group.gather(None)  # every rank has closed its file
        group.run_on_rank0(lambda: _merge(scratch, path, text, tokenizer))
    finally:
        if group.is_rank0:
            shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(path: Path) -> None:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise UserError(f"--per-token needs a file to write, and {path} is not one.")
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.read(len(FIRST_BYTES)) not in (b"", FIRST_BYTES):
            raise UserError(f"--per-token would overwrite {path}, which holds no earlier scores.")


def _scratch_beside(path: Path) -> Path:
    scratch = files.partial_name(path)
    scratch.mkdir(parents=True)
    return scratch


def _merge(scratch: Path, path: Path, text: Tokens, tokenizer: Tokenizer) -> None:
    parts = list(scratch.iterdir())
    label = cache(lambda token: json.dumps(tokenizer.label(token)))
    places = Places(text)
    with (scratch / "merged").open("w") as out:
        for start in range(1, len(text), BLOCK):
            count = min(BLOCK, len(text) - start)
            each = [np.fromfile(part, np.float32, count, offset=4 * start) for part in parts]
            documents, positions = places.of(start, count)
            columns = (text.read(start, count), np.sum(each, 0), documents, positions)
            scored = (column[text.counts(start, count)].tolist() for column in columns)
            for token, nll, document, position in zip(*scored, strict=True):
                number = f"{nll:.9g}" if math.isfinite(nll) else "null"
                out.write(
                    f'{{"token": {label(token)}, "id": {token}, "nll": {number}, '
                    f'"document": {document}, "position": {position}}}\n'
                )
    files.commit(scratch / "merged", path)
