"""Turn text, sound, token ids or a benchmark into a corpus that training can read.

txl prepare SOURCE... --out DIR     files, folders, globs or URLs of text, JSON, CSV or Parquet
txl prepare NAME                    a benchmark, into data/NAME unless --out names a folder

The benchmarks are shakespeare, enwik8, text8, wikitext-2, wikitext-103, ptb, lm1b and pg19.
"""

import argparse
import signal
import sys
from pathlib import Path

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_out, add_reading, given, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    add_out(parser, required=False)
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
        "--from", action="append", dest="copies", metavar="PATH", help="a copy on disk; repeatable"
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
    options = given(args)
    corpus, by_source = txl_dist.prepare(*options.pop("sources"), **options)
    if by_source:
        console.table("Tokens by source, and in how many documents", by_source)
    title = (
        f"{args.out or corpus.location}: {len(corpus.tokenizer):,} {corpus.tokenizer.kind} symbols"
    )
    console.result(title + corpus.caveat)
    for name, split in corpus.manifest["splits"].items():
        share = f", {split['unknown'] / split['tokens']:.1%} unknown" if split["unknown"] else ""
        share += f", {split['counted']:,} of them predicted" if split["counted"] else ""
        console.result(f"  {name:<5} {split['tokens']:>13,} tokens{share}")
