"""`txl prepare`: from a user's sources, or a benchmark's name, to a corpus."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from txl_dist import files
from txl_dist.api.arguments import checked_arguments
from txl_dist.api.reading import Reading, Several
from txl_dist.console import log
from txl_dist.data.corpus import CORPUS, Corpus
from txl_dist.data.datasets.catalog import NAMES
from txl_dist.data.datasets.recipes import Request, prepare_dataset
from txl_dist.data.prepare import vocabulary
from txl_dist.data.prepare.catalog import Source
from txl_dist.data.prepare.own_text import (
    Documents,
    Tally,
    learn_from_training_text,
    prepare_documents,
)
from txl_dist.data.prepare.splits import Role
from txl_dist.data.prepare.tokenize import reading_for
from txl_dist.data.prepare.vocabulary import VocabularyBuilder, read_word_list
from txl_dist.data.sources.arrays import MOST_IDS
from txl_dist.data.sources.copies import LocalCopies
from txl_dist.data.sources.documents import Sources
from txl_dist.data.tokenizers import (
    VOCAB_FILE,
    ByteTokenizer,
    IdsTokenizer,
    MulawTokenizer,
    SubwordTokenizer,
    Tokenizer,
    WordTokenizer,
)
from txl_dist.errors import UserError, did_you_mean
from txl_dist.urls import public_url

_MOST_ROWS = 12
_SAMPLE_RATES = range(1000, 384_001)
_FOR_OWN_TEXT = (
    "tokenizer", "valid", "test", "encoding", "text_field", "vocab_size", "min_count",
    "sample_rate", "separator", "skip_bad_records", "raw", "resplit", "dtype", "prompt_field",
)  # fmt: skip
_FOR_BENCHMARKS = ("copies", "mirror", "accept_non_canonical", "protocol", "shuffles")


class Options(Reading):
    """The arguments of `txl prepare`, whose help says what each is."""

    sources: Several = Field(min_length=1)
    out: Path
    overwrite: bool = False
    vocab: Path | None = None
    tokenizer: Literal["byte", "char", "word", "bpe", "mulaw", "ids"] | None = None
    sample_rate: PositiveInt | None = None
    dtype: Literal["uint16", "uint32"] | None = None
    separator: str | None = None
    valid: Several = ()
    test: Several = ()
    resplit: bool = False
    vocab_size: int | None = Field(None, ge=3)
    min_count: PositiveInt | None = None
    copies: Several = ()  # --from
    mirror: str | None = None
    accept_non_canonical: bool = False
    protocol: Literal["paper", "all-bytes"] | None = None
    shuffles: PositiveInt | None = None


class Prepared(NamedTuple):
    """What `prepare` returns."""

    corpus: Corpus
    by_source: list[dict[str, str]]  # a table of what went where; empty for a benchmark


@checked_arguments
def prepare(*sources: str | Path, out: str | Path | None = None, **options: Any) -> Prepared:
    """Turns text, sound, token ids or a benchmark into a corpus, as `txl prepare` does.

    A large input is tokenized in new processes, so call it under `if __name__ == "__main__":`.

    Args:
        *sources: Files, folders, globs or URLs; or else one benchmark's name.
        out: The new folder. A benchmark's is `data/NAME` by default, where its presets look.
        **options: The command's options as keywords, as `vocab_size=8000`. `--from` is `copies`.

    Returns:
        The `corpus`, and in `by_source` a table of what went where.

    Example:
        >>> corpus = prepare("README.md", out="data/words", tokenizer="word").corpus
    """
    is_benchmark = len(sources) == 1 and sources[0] in NAMES
    if out is None and not is_benchmark:
        raise UserError("Name the folder for the corpus with --out.")
    asked = Options(sources=sources, out=files.output_path(out or f"data/{sources[0]}"), **options)
    if is_benchmark:
        return Prepared(_benchmark(asked), [])
    return _own_text(asked)


def _refuse(options: Options, names: tuple[str, ...], reason: str) -> None:
    for option in names:
        if getattr(options, option):
            flag = "from" if option == "copies" else option.replace("_", "-")
            raise UserError(f"--{flag} does not apply {reason}.")


def _benchmark(options: Options) -> Corpus:
    name = options.sources[0]
    _refuse(
        options, _FOR_OWN_TEXT, f"to the benchmark {name}. For a file of that name, write ./{name}"
    )
    for option, only_for in (("protocol", "enwik8"), ("shuffles", "lm1b")):
        _refuse(options, (option,) * (name != only_for), f"to {name}, only to {only_for}")
    request = Request(
        name,
        options.out,
        copies=list(map(Path, options.copies)),
        mirror=options.mirror,
        accept_non_canonical=options.accept_non_canonical,
        tokenizer=_read_vocabulary(options.vocab, None) if options.vocab else None,
        protocol=options.protocol,
        shuffles=options.shuffles,
        overwrite=options.overwrite,
    )
    return prepare_dataset(request)


def _own_text(options: Options) -> Prepared:
    hint = did_you_mean(options.sources[0], NAMES)
    _refuse(options, _FOR_BENCHMARKS, f"to your own text, only to a benchmark. {hint[:-1]}")
    CORPUS.check_free(options.out, options.overwrite)
    if options.tokenizer not in (None, "ids"):
        _refuse(options, ("dtype",), f"to --tokenizer {options.tokenizer}")
    options.tokenizer = "ids" if options.dtype else options.tokenizer
    tokenizer = _fixed_tokenizer(options)
    reading = options.for_sources() | (reading_for(tokenizer) if tokenizer else {})
    if options.tokenizer == "ids":
        reading |= {"content": "ids", "dtype": options.dtype}
    content = reading.get("content", "text")
    if content != "text":
        _refuse(options, ("encoding", "text_field", "prompt_field", "raw"), f"to {content}")
        _refuse(options, ("skip_bad_records",) * (content == "ids"), "to ids")
    separator = _separator(options.separator, content)
    with files.scratch_beside(options.out) as scratch:
        copies = LocalCopies(scratch)
        try:
            sources, paths, source_of = _files(options, copies)
        except UserError as error:
            raise UserError(f"{error} {hint if hint.startswith('Did') else ''}".strip()) from None
        if options.tokenizer == "bpe" and not options.vocab:  # its merges take a pass of their own
            paths = list(map(copies.rereadable, paths))
        each = Sources(paths, source_of=source_of, names=copies.names, **reading)
        documents = Documents(each, sources, by_names=not options.resplit)
        builder = _vocabulary(options, tokenizer, documents, separator)
        corpus, tally = prepare_documents(
            documents, builder, options.out, overwrite=options.overwrite, separator=separator
        )
    if named := tally.held_out_by_name:
        log.info(
            f"Files such as {', '.join(named[:3])} are held out because of their names. "
            "If they are not a data set's own splits, pass --resplit."
        )
    return Prepared(corpus, _rows(sources, tally))


def _files(options: Options, copies: LocalCopies) -> tuple[list[Source], list[Path], list[int]]:
    """The sources, their files, and each file's source. A split has a file only once."""
    named = {Role.TRAIN: options.sources, Role.VALID: options.valid, Role.TEST: options.test}
    sources = [Source(name, role) for role, names in named.items() for name in names]
    found: dict[tuple[Role, Path], tuple[Path, int]] = {}
    for number, source in enumerate(sources):
        for path in copies.find_files(source.name):
            found.setdefault((source.role, path.resolve()), (path, number))
    # A folder of training text may hold the held-out files too, or an earlier result.
    out = options.out.resolve()
    held_out = {real for role, real in found if role != Role.TRAIN}
    kept = [
        pair
        for (role, real), pair in found.items()
        if role != Role.TRAIN or not (real in held_out or real.parent == out)
    ]
    if not any(sources[number].role == Role.TRAIN for _, number in kept):
        raise UserError("Every training file is also in --valid, --test or --out. Name others.")
    return sources, [path for path, _ in kept], [number for _, number in kept]


def _rows(sources: list[Source], tally: Tally) -> list[dict[str, str]]:
    """A row for each source. Many, as from a shell's glob, share rows by folder."""
    names = [public_url(source.name) for source in sources]
    if len(names) > _MOST_ROWS:
        names = [name[: name.rfind("/") + 1] + "*" for name in names]
    shown = set(list(dict.fromkeys(names))[:_MOST_ROWS])
    numbers_of: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        numbers_of.setdefault(name if name in shown else "all others", []).append(number)
    rows = []
    for name, own in numbers_of.items():
        row = {"source": os.fsencode(name).decode(errors="replace")}
        for split, tokens in tally.tokens.items():
            row[split] = (
                f"{tokens[own].sum():,} in {tally.documents[split][own].sum():,} document(s)"
            )
        if (left_out := tally.documents["left out"]).any():
            row["documents left out"] = f"{left_out[own].sum():,}"
        rows.append(row)
    return rows


def _fixed_tokenizer(options: Options) -> Tokenizer | None:
    """The tokenizer, unless it must be learnt from the sources."""
    if options.vocab:
        _refuse(options, ("vocab_size", "min_count", "sample_rate"), "to a given --vocab")
        return _read_vocabulary(
            options.vocab, None if options.tokenizer == "ids" else options.tokenizer
        )
    if options.tokenizer == "mulaw":
        _refuse(options, ("vocab_size", "min_count"), "to sound")
        if (rate := options.sample_rate or 16_000) not in _SAMPLE_RATES:
            raise UserError(f"--sample-rate is in Hz, from 1000 to 384000, and not {rate}.")
        return MulawTokenizer(rate)
    _refuse(options, ("sample_rate",), "without --tokenizer mulaw")
    if options.tokenizer in (None, "byte"):
        _refuse(options, ("vocab_size", "min_count"), "to bytes. Choose a --tokenizer")
        return ByteTokenizer()
    if options.tokenizer in ("bpe", "ids"):
        _refuse(options, ("min_count",), f"to {options.tokenizer}")
    if (options.vocab_size or 0) > MOST_IDS and options.tokenizer in ("bpe", "ids"):
        raise UserError(f"--vocab-size can be at most {MOST_IDS:,}.")
    return (
        IdsTokenizer(options.vocab_size)
        if options.tokenizer == "ids" and options.vocab_size
        else None
    )


def _vocabulary(
    options: Options, given: Tokenizer | None, documents: Documents, separator: bytes
) -> VocabularyBuilder:
    if options.tokenizer == "ids":
        return vocabulary.IdsVocabulary(given)
    if given:
        return vocabulary.FixedVocabulary(given)
    if options.tokenizer == "bpe":
        special = separator.decode() if separator.strip() else None
        subwords = learn_from_training_text(documents, options.vocab_size, special)
        return vocabulary.FixedVocabulary(subwords)
    kind = vocabulary.WordVocabulary if options.tokenizer == "word" else vocabulary.CharVocabulary
    return kind(vocabulary.Limits(options.vocab_size, options.min_count or 1))


def _separator(text: str | None, content: str) -> bytes:
    """The value of --separator, as the bytes that the tokenizer reads."""
    if not text or content == "text":
        return (text or "").replace(r"\n", "\n").encode(errors="replace")
    if content == "sound" or not text.isdecimal() or int(text) >= MOST_IDS:
        raise UserError("--separator must be an id for ids, and does not apply to sound.")
    return int(text).to_bytes(4, "little")


def _read_vocabulary(path: Path, kind: str | None) -> Tokenizer:
    tokenizer: Tokenizer
    if path.name == VOCAB_FILE and path.with_name(files.MANIFEST).is_file():
        path = path.parent  # this project's own, and no tokenizer.json
    if CORPUS.holds(path):
        tokenizer = Corpus(path).tokenizer
    elif (path / "tokenizer.json").is_file():
        tokenizer = SubwordTokenizer.from_folder(path)
    elif path.is_dir():
        from txl_dist.checkpoint.store import open_model  # it imports torch

        tokenizer = open_model(path, diverged_too=True).tokenizer
    elif path.suffix.lower() == ".json":
        tokenizer = SubwordTokenizer.from_file(path)
    else:
        tokenizer = WordTokenizer.from_symbols(read_word_list(path))
    if kind not in (None, tokenizer.kind):
        raise UserError(f"{path} is a {tokenizer.kind} vocabulary. Leave out --tokenizer {kind}.")
    return tokenizer
