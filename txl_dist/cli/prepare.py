"""Turn text, sound, token ids or a benchmark into a corpus that training can read.

txl prepare SOURCE... --out DIR     files, folders, globs or URLs of text, JSON, CSV or Parquet
txl prepare NAME --out DIR          enwik8, text8, wikitext-2, wikitext-103, ptb, lm1b or pg19
"""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from txl_dist import console, files
from txl_dist.cli.arguments import add_out, add_reading, reading_options, whole_number
from txl_dist.console import log
from txl_dist.data.datasets.catalog import NAMES
from txl_dist.errors import UserError, did_you_mean
from txl_dist.urls import public_url

if TYPE_CHECKING:
    from txl_dist.data.corpus import Corpus
    from txl_dist.data.prepare.catalog import Source
    from txl_dist.data.prepare.own_text import Documents, Tally
    from txl_dist.data.prepare.vocabulary import VocabularyBuilder
    from txl_dist.data.sources.copies import LocalCopies
    from txl_dist.data.tokenizers import Tokenizer

_MOST_ROWS = 12
_SAMPLE_RATES = range(1000, 384_001)
_FOR_OWN_TEXT = (
    "tokenizer", "valid", "test", "encoding", "text_field", "vocab_size", "min_count",
    "sample_rate", "separator", "skip_bad_records", "raw", "resplit", "dtype",
)  # fmt: skip
_FOR_BENCHMARKS = ("from", "mirror", "accept_non_canonical", "protocol", "shuffles")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    add_out(parser)
    parser.add_argument(
        "--vocab",
        type=Path,
        metavar="PATH",
        help="the vocabulary of a model, a corpus, a tokenizer.json or its folder, or a word list",
    )

    own = parser.add_argument_group("your own text")
    own.add_argument(
        "--tokenizer",
        choices=["byte", "char", "word", "bpe", "mulaw", "ids"],
        help="default: byte; mulaw reads sound, and ids reads arrays of integers",
    )
    own.add_argument(
        "--sample-rate", type=whole_number(1), metavar="HZ", help="for mulaw; default: 16000"
    )
    own.add_argument(
        "--dtype", choices=["uint16", "uint32"], help="read files of ids that have no header"
    )
    own.add_argument(
        "--separator", metavar="TOKEN", help=r"goes between documents; \n is a line end"
    )
    for split in ("valid", "test"):
        own.add_argument(
            f"--{split}",
            action="append",
            metavar="PATH",
            help=f"the {split} text; by default, 5%% of the documents",
        )
    own.add_argument(
        "--resplit", action="store_true", help="ignore the splits that the files' names declare"
    )
    add_reading(own)
    own.add_argument(
        "--vocab-size", type=whole_number(3), metavar="N", help="at most; 32000 for bpe"
    )
    own.add_argument(
        "--min-count", type=whole_number(1), metavar="N", help="rarer tokens are unknown"
    )

    named = parser.add_argument_group("benchmarks")
    named.add_argument(
        "--from", action="append", type=Path, metavar="PATH", help="a copy on disk; repeatable"
    )
    named.add_argument("--mirror", metavar="URL", help="download the same file names from here")
    named.add_argument(
        "--accept-non-canonical", action="store_true", help="use a copy that fails the checks"
    )
    named.add_argument(
        "--protocol", choices=["paper", "all-bytes"], help="enwik8: paper (default) drops newlines"
    )
    named.add_argument("--shuffles", type=whole_number(1), metavar="N", help="lm1b: default 4")


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    is_benchmark = len(args.sources) == 1 and args.sources[0] in NAMES
    corpus = _benchmark(args) if is_benchmark else _own_text(args)
    title = f"{args.out}: {len(corpus.tokenizer):,} {corpus.tokenizer.kind} symbols"
    console.result(title + corpus.caveat)
    for name, split in corpus.manifest["splits"].items():
        share = f", {split['unknown'] / split['tokens']:.1%} unknown" if split["unknown"] else ""
        console.result(f"  {name:<5} {split['tokens']:>13,} tokens{share}")


def _refuse(args: argparse.Namespace, options: tuple[str, ...], reason: str) -> None:
    for option in options:
        if getattr(args, option):
            raise UserError(f"--{option.replace('_', '-')} does not apply {reason}.")


def _benchmark(args: argparse.Namespace) -> "Corpus":
    from txl_dist.data.datasets.recipes import Request, prepare_dataset

    name = args.sources[0]
    _refuse(
        args, _FOR_OWN_TEXT, f"to the benchmark {name}. For a file of that name, write ./{name}"
    )
    for option, only_for in (("protocol", "enwik8"), ("shuffles", "lm1b")):
        _refuse(args, (option,) * (name != only_for), f"to {name}, only to {only_for}")
    request = Request(
        name,
        args.out,
        copies=getattr(args, "from") or [],
        mirror=args.mirror,
        accept_non_canonical=args.accept_non_canonical,
        tokenizer=args.vocab and _read_vocabulary(args.vocab, None),
        protocol=args.protocol,
        shuffles=args.shuffles,
        overwrite=args.overwrite,
    )
    return prepare_dataset(request)


def _own_text(args: argparse.Namespace) -> "Corpus":
    from txl_dist.data.corpus import CORPUS
    from txl_dist.data.prepare.own_text import Documents, prepare_documents
    from txl_dist.data.prepare.tokenize import reading_for
    from txl_dist.data.sources.copies import LocalCopies
    from txl_dist.data.sources.documents import Sources

    hint = did_you_mean(args.sources[0], NAMES)
    _refuse(args, _FOR_BENCHMARKS, f"to your own text, only to a benchmark. {hint[:-1]}")
    CORPUS.check_free(args.out, args.overwrite)
    if args.tokenizer not in (None, "ids"):
        _refuse(args, ("dtype",), f"to --tokenizer {args.tokenizer}")
    args.tokenizer = "ids" if args.dtype else args.tokenizer
    tokenizer = _fixed_tokenizer(args)
    options = reading_options(args) | (reading_for(tokenizer) if tokenizer else {})
    if args.tokenizer == "ids":
        options |= {"content": "ids", "dtype": args.dtype}
    content = options.get("content", "text")
    if content != "text":
        _refuse(args, ("encoding", "text_field", "raw"), f"to {content}")
        _refuse(args, ("skip_bad_records",) * (content == "ids"), "to ids")
    separator = _separator(args.separator, content)
    with files.scratch_beside(args.out) as scratch:
        copies = LocalCopies(scratch)
        try:
            sources, paths, source_of = _files(args, copies)
        except UserError as error:
            raise UserError(f"{error} {hint if hint.startswith('Did') else ''}".strip()) from None
        if args.tokenizer == "bpe" and not args.vocab:  # its merges take a pass of their own
            paths = list(map(copies.rereadable, paths))
        each = Sources(paths, source_of=source_of, names=copies.names, **options)
        documents = Documents(each, sources, by_names=not args.resplit)
        vocabulary = _vocabulary(args, tokenizer, documents, separator)
        corpus, tally = prepare_documents(
            documents, vocabulary, args.out, overwrite=args.overwrite, separator=separator
        )
    console.table("Tokens by source, and in how many documents", _rows(sources, tally))
    if named := tally.held_out_by_name:
        log.info(
            f"Files such as {', '.join(named[:3])} are held out because of their names. "
            "If they are not a data set's own splits, pass --resplit."
        )
    return corpus


def _files(
    args: argparse.Namespace, copies: "LocalCopies"
) -> tuple[list["Source"], list[Path], list[int]]:
    """The sources, their files, and each file's source. A split has a file only once."""
    from txl_dist.data.prepare.catalog import Source
    from txl_dist.data.prepare.splits import Role

    named = {Role.TRAIN: args.sources, Role.VALID: args.valid or [], Role.TEST: args.test or []}
    sources = [Source(name, role) for role, names in named.items() for name in names]
    found: dict[tuple[Role, Path], tuple[Path, int]] = {}
    for number, source in enumerate(sources):
        for path in copies.find_files(source.name):
            found.setdefault((source.role, path.resolve()), (path, number))
    # A folder of training text may hold the held-out files too, or an earlier result.
    out = args.out.resolve()
    held_out = {real for role, real in found if role != Role.TRAIN}
    kept = [
        pair
        for (role, real), pair in found.items()
        if role != Role.TRAIN or not (real in held_out or real.parent == out)
    ]
    if not any(sources[number].role == Role.TRAIN for _, number in kept):
        raise UserError("Every training file is also in --valid, --test or --out. Name others.")
    return sources, [path for path, _ in kept], [number for _, number in kept]


def _rows(sources: list["Source"], tally: "Tally") -> list[dict[str, str]]:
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
            row[split] = f"{tokens[own].sum():,} in {tally.documents[split][own].sum():,}"
        if (left_out := tally.documents["left out"]).any():
            row["documents left out"] = f"{left_out[own].sum():,}"
        rows.append(row)
    return rows


def _fixed_tokenizer(args: argparse.Namespace) -> "Tokenizer | None":
    """The tokenizer, unless it must be learnt from the sources."""
    from txl_dist.data.sources.arrays import MOST_IDS
    from txl_dist.data.tokenizers import ByteTokenizer, IdsTokenizer, MulawTokenizer

    if args.vocab:
        _refuse(args, ("vocab_size", "min_count", "sample_rate"), "to a given --vocab")
        return _read_vocabulary(args.vocab, None if args.tokenizer == "ids" else args.tokenizer)
    if args.tokenizer == "mulaw":
        _refuse(args, ("vocab_size", "min_count"), "to sound")
        if (rate := args.sample_rate or 16_000) not in _SAMPLE_RATES:
            raise UserError(f"--sample-rate is in Hz, from 1000 to 384000, and not {rate}.")
        return MulawTokenizer(rate)
    _refuse(args, ("sample_rate",), "without --tokenizer mulaw")
    if args.tokenizer in (None, "byte"):
        _refuse(args, ("vocab_size", "min_count"), "to bytes. Choose a --tokenizer")
        return ByteTokenizer()
    if args.tokenizer in ("bpe", "ids"):
        _refuse(args, ("min_count",), f"to {args.tokenizer}")
    if (args.vocab_size or 0) > MOST_IDS and args.tokenizer in ("bpe", "ids"):
        raise UserError(f"--vocab-size can be at most {MOST_IDS:,}.")
    return IdsTokenizer(args.vocab_size) if args.tokenizer == "ids" and args.vocab_size else None


def _vocabulary(
    args: argparse.Namespace, given: "Tokenizer | None", documents: "Documents", separator: bytes
) -> "VocabularyBuilder":
    from txl_dist.data.prepare import vocabulary
    from txl_dist.data.prepare.own_text import learn_from_training_text

    if args.tokenizer == "ids":
        return vocabulary.IdsVocabulary(given)
    if given:
        return vocabulary.FixedVocabulary(given)
    if args.tokenizer == "bpe":
        special = separator.decode() if separator.strip() else None
        subwords = learn_from_training_text(documents, args.vocab_size, special)
        return vocabulary.FixedVocabulary(subwords)
    kind = vocabulary.WordVocabulary if args.tokenizer == "word" else vocabulary.CharVocabulary
    return kind(vocabulary.Limits(args.vocab_size, args.min_count or 1))


def _separator(text: str | None, content: str) -> bytes:
    """The value of --separator, as the bytes that the tokenizer reads."""
    from txl_dist.data.sources.arrays import MOST_IDS

    if not text or content == "text":
        return (text or "").replace(r"\n", "\n").encode(errors="replace")
    if content == "sound" or not text.isdecimal() or int(text) >= MOST_IDS:
        raise UserError("--separator must be an id for ids, and does not apply to sound.")
    return int(text).to_bytes(4, "little")


def _read_vocabulary(path: Path, kind: str | None) -> "Tokenizer":
    from txl_dist.data.corpus import CORPUS, Corpus
    from txl_dist.data.prepare.vocabulary import read_word_list
    from txl_dist.data.tokenizers import VOCAB_FILE
    from txl_dist.data.tokenizers.basic import WordTokenizer
    from txl_dist.data.tokenizers.bpe import SubwordTokenizer

    tokenizer: Tokenizer
    if path.name == VOCAB_FILE and path.with_name(files.MANIFEST).is_file():
        path = path.parent  # this project's own, and no tokenizer.json
    if CORPUS.holds(path):
        tokenizer = Corpus(path).tokenizer
    elif (path / "tokenizer.json").is_file():
        tokenizer = SubwordTokenizer.from_file(path / "tokenizer.json")
    elif path.is_dir():
        from txl_dist.checkpoint.store import open_model

        tokenizer = open_model(path, diverged_too=True).tokenizer
    elif path.suffix.lower() == ".json":
        tokenizer = SubwordTokenizer.from_file(path)
    else:
        tokenizer = WordTokenizer.from_symbols(read_word_list(path))
    if kind not in (None, tokenizer.kind):
        raise UserError(f"{path} is a {tokenizer.kind} vocabulary. Leave out --tokenizer {kind}.")
    return tokenizer
