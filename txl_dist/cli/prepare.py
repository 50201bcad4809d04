"""Turn text, sound, token ids or a benchmark into a corpus that training can read.

For example:

    txl prepare my-texts/ --out data/mine    reads your own text, JSON, CSV or Parquet files
    txl prepare enwik8                       downloads a benchmark into data/enwik8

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
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="files, folders, globs or URLs, or else the name of one benchmark",
    )
    add_out(parser, required=False)
    parser.add_argument(
        "--vocab",
        type=Path,
        metavar="PATH",
        help="reuse a vocabulary: that of a model or a corpus, a tokenizer.json or its folder, or "
        "a file with one token on each line",
    )

    own = parser.add_argument_group("your own text")
    own.add_argument(
        "--tokenizer",
        choices=["byte", "char", "word", "bpe", "mulaw", "ids"],
        help="how to make tokens (default: byte); bpe learns subwords, mulaw reads sound, and ids "
        "reads arrays of integers",
    )
    own.add_argument(
        "--sample-rate",
        type=whole_number(1),
        metavar="HZ",
        help="with mulaw, the rate to resample the sound to (default: 16000)",
    )
    own.add_argument(
        "--dtype",
        choices=["uint16", "uint32"],
        help="read the files as raw token ids of this type, as nanoGPT writes them",
    )
    own.add_argument(
        "--separator",
        metavar="TOKEN",
        help="a token to put between documents; \\n stands for a line end",
    )
    for split in ("valid", "test"):
        own.add_argument(
            f"--{split}",
            action="append",
            metavar="PATH",
            help=f"use these files as the {split} split, instead of holding out 5%% of the text",
        )
    own.add_argument(
        "--resplit",
        action="store_true",
        help="do not treat files named train, valid or test as those splits",
    )
    add_reading(own)
    own.add_argument(
        "--vocab-size",
        type=whole_number(3),
        metavar="N",
        help="the most tokens that a new vocabulary may have (default: 32000 with bpe, and "
        "otherwise no limit)",
    )
    own.add_argument(
        "--min-count",
        type=whole_number(1),
        metavar="N",
        help="with char or word, treat tokens that occur fewer than N times as unknown",
    )

    named = parser.add_argument_group("benchmarks")
    named.add_argument(
        "--from",
        action="append",
        dest="copies",
        metavar="PATH",
        help="use this copy on disk instead of downloading; repeat it for several files",
    )
    named.add_argument(
        "--mirror", metavar="URL", help="download the benchmark's files from this URL instead"
    )
    named.add_argument(
        "--accept-non-canonical",
        action="store_true",
        help="use a copy of the benchmark that does not match the published checksums",
    )
    named.add_argument(
        "--protocol",
        choices=["paper", "all-bytes"],
        help="for enwik8: paper (the default) drops newlines as the original code does, and "
        "all-bytes keeps them",
    )
    named.add_argument(
        "--shuffles",
        type=whole_number(1),
        metavar="N",
        help="for lm1b: how many random orders of the sentences to store (default: 4)",
    )


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    options = given(args)
    corpus, by_source = txl_dist.prepare(*options.pop("sources"), **options)
    if by_source:
        console.table(
            "Tokens from each source" + ", without separators" * bool(args.separator), by_source
        )
    tokenizer = corpus.tokenizer
    title = f"{args.out or corpus.location}: a {tokenizer.kind} vocabulary of {len(tokenizer):,}"
    console.result(title + corpus.caveat)
    for name, split in corpus.manifest["splits"].items():
        share = f", {split['unknown'] / split['tokens']:.1%} unknown" if split["unknown"] else ""
        share += f", {split['counted']:,} of them targets of the loss" if split["counted"] else ""
        console.result(f"  {name:<5} {split['tokens']:>13,} tokens{share}")
