"""Turn text into a corpus that training can read."""

import argparse
from pathlib import Path

from txl_dist import console, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="text files")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--tokenizer", choices=["byte", "word"], default="byte")
    parser.add_argument("--valid", metavar="PATH", help="validation text")
    parser.add_argument("--test", metavar="PATH", help="test text")
    parser.add_argument("--encoding", metavar="NAME", help="if the text is not UTF-8")
    parser.add_argument("--overwrite", action="store_true", help="replace the corpus in DIR")


def run(args: argparse.Namespace) -> None:
    from txl_dist.data.prepare import prepare
    from txl_dist.data.sources import find_files, read_documents
    from txl_dist.data.tokenizers import ByteTokenizer
    from txl_dist.data.vocabulary import FixedVocabulary, WordVocabulary

    if args.encoding:
        text.check_encoding(args.encoding)
    named = {"train": args.sources, "valid": [args.valid], "test": [args.test]}
    splits = {
        name: read_documents(find_files(sources), args.encoding)
        for name, sources in named.items()
        if sources != [None]
    }
    vocabulary = WordVocabulary() if args.tokenizer == "word" else FixedVocabulary(ByteTokenizer())
    corpus = prepare(splits, vocabulary, args.out, overwrite=args.overwrite)
    console.result(f"{args.out}: {len(corpus.tokenizer):,} {corpus.tokenizer.kind} symbols")
    for name in corpus.manifest["splits"]:
        console.result(f"  {name:<5} {len(corpus.split(name)):>13,} tokens")
