"""Finds a data set's own splits, from names such as `train/`, `wiki.valid.tokens` or `test.jsonl`.

A name counts beside another that begins in the same way and says "train", or if nearly all the text
is named for splits. So a lone `test.txt`, or a folder named `dev` above it all, is no split.
"""

import os
import re
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from txl_dist.data.sources import kinds

NEARLY_ALL = 0.95
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<valid>val(?:id(?:ation)?)?|dev|eval)"
    r"|(?P<test>test(?:ing)?|h[eo]ld[-_]?out))(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)
# What follows the first word of a title, such as Val_Kilmer or "Test cricket".
_REST_OF_A_TITLE = re.compile(r"[ _](?!set|data|split|part)[a-z]", re.IGNORECASE)
# A project's train.py and test.py are programs, and no splits.
_CODE_SUFFIXES = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".md", ".js", ".c", ".cpp")


class Mark(NamedTuple):
    """A split's name in a path, and the data set that it would be a split of."""

    data_set: str  # the path up to the name, without a shard's number
    split: str


def marks_in(file: str) -> tuple[Mark, ...]:
    """The names of splits in a path, outermost first."""
    path = os.path.abspath(file)  # noqa: PTH100 (it also removes "..", and follows no link)
    if path.startswith("/dev/fd/") or path == "/dev/stdin":
        return ()
    end = path.rfind("/") if kinds.suffix(path) in _CODE_SUFFIXES else len(path)
    return tuple(
        Mark(re.sub(r"[\d._-]+$", "", path[: word.start()]), str(word.lastgroup))
        for word in _SPLIT_WORD.finditer(path, 0, end)
        if not (word[0].istitle() and _REST_OF_A_TITLE.match(path, word.end()))
    )


def declared_splits(files: Sequence[tuple[Mark, ...]], sizes: Sequence[float]) -> list[Mark | None]:
    """For each file, given the marks and sizes of all: the mark that decides its split, if any."""
    marks = {mark for own in files for mark in own}
    with_training = {mark.data_set for mark in marks if mark.split == "train"}
    data_sets = with_training & {mark.data_set for mark in marks if mark.split != "train"}
    paired = [next((mark for mark in own if mark.data_set in data_sets), None) for own in files]
    above_all = marks.intersection(*compress(files, sizes))
    innermost = [next((mark for mark in own[::-1] if mark not in above_all), None) for own in files]
    named = [(mark or own) for mark, own in zip(paired, innermost, strict=True)]
    is_mostly_named = sum(compress(sizes, named)) >= NEARLY_ALL * sum(sizes)
    if named != paired and is_mostly_named and any(own and own.split == "train" for own in named):
        return [own and Mark("", own.split) for own in named]
    return paired
