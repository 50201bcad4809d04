"""Turn text, or one of the papers' benchmarks, into a corpus that training can read.

txl prepare SOURCE... --out DIR     files, folders and globs; compressed, zipped or JSON Lines
txl prepare NAME --out DIR          enwik8, text8, wikitext-2, wikitext-103, ptb, lm1b or pg19
"""

import argparse
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from txl_dist import console, files
from txl_dist.cli.arguments import add_out, add_reading, whole_number
from txl_dist.console import log
from txl_dist.data.datasets.catalog import NAMES
from txl_dist.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from txl_dist.data.corpus import Corpus
    from txl_dist.data.prepare.vocabulary import VocabularyBuilder
    from txl_dist.data.sources.documents import Sources
    from txl_dist.data.tokenizers import Tokenizer

_FOR_OWN_TEXT = ("tokenizer", "valid", "test", "encoding", "text_field", "vocab_size", "min_count")
_FOR_BENCHMARKS = ("from", "mirror", "accept_non_canonical", "protocol", "shuffles")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    add_out(parser)
    parser.add_argument(
        "--vocab",
        type=Path,
        metavar="PATH",
        help="use this vocabulary: a model, a corpus, a tokenizer.json, or one token a line",
    )

    own = parser.add_argument_group("your own text")
    own.add_argument("--tokenizer", choices=["byte", "char", "word", "bpe"], help="default: byte")
    for split in ("valid", "test"):
        own.add_argument(
            f"--{split}",
            action="append",
            metavar="PATH",
            help=f"the {split} text; with neither, both are cut from the end of the sources",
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
    from txl_dist.data.prepare.pipeline import prepare
    from txl_dist.data.sources.documents import Sources
    from txl_dist.data.sources.paths import find_files, rereadable

    hint = did_you_mean(args.sources[0], NAMES)
    _refuse(args, _FOR_BENCHMARKS, f"to your own text, only to a benchmark. {hint[:-1]}")
    CORPUS.check_free(args.out, args.overwrite)
    try:
        paths = {"train": find_files(args.sources)}
    except UserError as error:
        raise UserError(f"{error} {hint if hint.startswith('Did') else ''}".strip()) from None
    paths |= {name: find_files(vars(args)[name]) for name in ("valid", "test") if vars(args)[name]}
    paths["train"] = _without(
        paths["train"], [p for s in paths if s != "train" for p in paths[s]], args.out
    )
    with ExitStack() as stack:
        if args.tokenizer == "bpe" and not args.vocab:  # its merges take a pass of their own
            paths["train"] = stack.enter_context(rereadable(paths["train"], args.out.resolve()))
        splits = {
            name: Sources(paths[name], args.encoding, args.text_field, name) for name in paths
        }
        return prepare(splits, _vocabulary(args, splits), args.out, overwrite=args.overwrite)


def _vocabulary(args: argparse.Namespace, splits: dict[str, "Sources"]) -> "VocabularyBuilder":
    from txl_dist.data.prepare.pipeline import HELD_OUT_SHARE
    from txl_dist.data.prepare.vocabulary import (
        CharVocabulary,
        FixedVocabulary,
        Limits,
        WordVocabulary,
    )
    from txl_dist.data.tokenizers.basic import ByteTokenizer
    from txl_dist.data.tokenizers.bpe import train_subwords

    if args.vocab:
        _refuse(args, ("vocab_size", "min_count"), "to a given --vocab")
        return FixedVocabulary(_read_vocabulary(args.vocab, args.tokenizer))
    if args.tokenizer in (None, "byte"):
        _refuse(args, ("vocab_size", "min_count"), "to bytes. Choose a --tokenizer")
        return FixedVocabulary(ByteTokenizer())
    if args.tokenizer == "bpe":
        _refuse(args, ("min_count",), "to bpe")
        share = 1 - 2 * HELD_OUT_SHARE if len(splits) == 1 else 1
        return FixedVocabulary(train_subwords(splits["train"], args.vocab_size, share))
    limits = Limits(args.vocab_size, args.min_count or 1)
    return WordVocabulary(limits) if args.tokenizer == "word" else CharVocabulary(limits)


def _without(training: list[Path], held_out: list[Path], out: Path) -> list[Path]:
    """The training files, less the validation text or earlier results that a folder may hold."""
    unwanted = {path.resolve() for path in held_out}
    out = out.resolve()
    kept = [p for p in training if p.resolve() not in unwanted and p.resolve().parent != out]
    if kept and len(kept) < len(training):
        log.info(
            f"Not training on {len(training) - len(kept)} file(s) of --valid, --test or --out."
        )
    if not kept:
        log.warning("The training text is also the validation or test text.")
    return kept or training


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
    elif path.is_dir():
        from txl_dist.checkpoint.store import open_model

        tokenizer = open_model(path).tokenizer
    elif path.suffix == ".json":
        tokenizer = SubwordTokenizer.from_file(path)
    else:
        tokenizer = WordTokenizer.from_symbols(read_word_list(path))
    if kind not in (None, tokenizer.kind):
        raise UserError(f"{path} is a {tokenizer.kind} vocabulary. Leave out --tokenizer {kind}.")
    return tokenizer
