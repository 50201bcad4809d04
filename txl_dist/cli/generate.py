"""Generate text, sound or token ids that continue a prompt."""

import argparse
import os
import sys
from collections import deque
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from txl_dist import console, files
from txl_dist.api.reading import Reading
from txl_dist.cli.arguments import (
    READING,
    add_model,
    add_reading,
    check_out_file,
    given,
    open_language_model,
    print_json,
    whole_number,
)
from txl_dist.console import log
from txl_dist.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from txl_dist.inference.generate import Sampling
    from txl_dist.inference.language_model import Input, LanguageModel

_SOUND_SUFFIXES = (".wav", ".flac")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument(
        "--prompt", default="", metavar="TEXT", help="the text to continue (default: a line end)"
    )
    prompt.add_argument(
        "--prompt-file",
        metavar="FILE",
        help="a file to continue: text, sound or a .npy array, whichever the model reads",
    )
    parser.add_argument(
        "--chat",
        action="store_true",
        help="put --prompt into the model's chat template as a user's message, and stop after the "
        "answer",
    )
    parser.add_argument(
        "--tokens",
        type=whole_number(0),
        metavar="N",
        help="how many tokens to generate (default: 200, or one second of sound)",
    )
    parser.add_argument(
        "--top-k",
        type=whole_number(0),
        metavar="K",
        help="draw only from the K likeliest tokens; 0 allows all (default: 40 for text, and "
        "otherwise 0)",
    )
    parser.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="draw only from the likeliest tokens whose probabilities add up to P (default: 1)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=1.0,
        metavar="T",
        help="below 1 the samples are more predictable, and above 1 more varied (default: 1)",
    )
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    parser.add_argument(
        "--seed",
        type=whole_number(0),
        metavar="S",
        help="make the samples repeatable (default: a new seed each time)",
    )
    parser.add_argument(
        "--samples",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="how many continuations to draw (default: 1)",
    )
    parser.add_argument(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="end a sample just before this text; repeat it for several",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print each sample as a JSON object")
    output.add_argument(
        "--out",
        type=files.output_path,
        metavar="FILE",
        help="write to this file: token ids for .npy, sound for .wav or .flac, and otherwise text",
    )
    add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.inference.generate import Sampling
    from txl_dist.inference.language_model import default_top_k

    model = open_language_model(args.model, args.overrides, args)
    tokenizer = model.tokenizer
    top_k = default_top_k(tokenizer) if args.top_k is None else args.top_k
    sampling = Sampling(top_k, args.top_p, 0 if args.greedy else args.temperature, args.seed)
    tokens = (tokenizer.sample_rate or 200) if args.tokens is None else args.tokens
    suffix = args.out.suffix.lower() if args.out else ""
    if (tokenizer.content == "sound") != (suffix in _SOUND_SUFFIXES) and suffix != ".npy":
        wanted = "FILE.wav, .flac or .npy" if tokenizer.content == "sound" else "no sound file"
        raise UserError(f"This is a model of {tokenizer.content}, so it takes --out {wanted}.")
    if args.chat:
        args.prompt = _as_chat(args, model)
        args.stop += filter(None, [tokenizer.separator])
        args.stop += map(tokenizer.label, tokenizer.conventions.stop_ids)
    prompt = _prompt(args, model)
    if args.out:
        _write(args, model, prompt, tokens, sampling)
        return

    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if args.samples == 1 and not args.json:
        for (piece,) in model.stream(prompt, tokens, sampling, stop=args.stop):
            console.result(_harmless(piece), end="")
        if sys.stdout.isatty():
            console.result("")
        return
    for number, sample in enumerate(
        model.sample(prompt, args.samples, tokens, sampling, args.stop), 1
    ):
        if args.json:
            print_json({"sample": number, "text": sample})
        else:
            console.result(f"--- sample {number} ---\n{_harmless(sample)}")


def _as_chat(args: argparse.Namespace, model: "LanguageModel") -> str:
    conventions = model.tokenizer.conventions
    if not (args.prompt and conventions.chat_template):
        raise UserError("--chat needs --prompt, and a model whose tokenizer has a chat template.")
    try:
        return conventions.render_chat([{"role": "user", "content": args.prompt}], True)
    except ValueError as error:
        raise UserError(f"The prompt {error}.") from None


def _prompt(args: argparse.Namespace, model: "LanguageModel") -> "np.ndarray":
    """The ids of the part of the prompt that the model can reach."""
    import numpy as np

    from txl_dist.api.texts import read_tokens

    tokenizer = model.tokenizer
    reading = Reading(**given(args, *READING))
    encoding = reading.for_sources()["encoding"]
    prompt: Input = os.fsencode(args.prompt)
    text = b""
    if args.prompt_file is not None:
        path = Path(args.prompt_file)
        is_blank = tokenizer.content == "text" and path.is_file() and not path.stat().st_size
        prompt = b"" if is_blank else read_tokens(args.prompt_file, reading, model)
    elif args.prompt and tokenizer.content != "text":
        raise UserError(f"This model reads {tokenizer.content}. Give its prompt as --prompt-file.")
    elif tokenizer.kind != "byte":
        text = "".join(files.decode([os.fsencode(args.prompt)], "The prompt", encoding)).encode()
        prompt = text
    # A chat template writes any opening token itself.
    ids = model.prompt_ids(tokenizer.encode(text) if args.chat else prompt)
    if unknown := ids.count(tokenizer.unknown):  # type: ignore[arg-type]
        text = text or _last_text(args.prompt_file, reading, model)
        names = ", ".join(map(repr, tokenizer.unknown_in(text)[:9]))
        log.warning(
            f"{unknown:,} of the prompt's tokens are not in the vocabulary. {names}".strip()
        )
    return np.array(ids)


def _last_text(file: str | None, reading: Reading, model: "LanguageModel") -> bytes:
    """The end of the prompt's file, if there is one and it is no pipe."""
    from txl_dist.data.prepare.tokenize import pieces_of, sources_of

    path = Path(file or "")
    if not (path.is_file() and path.stat().st_size):
        return b""
    sources = sources_of(path, model.tokenizer, **reading.for_sources())
    return b"".join(deque(chain.from_iterable(pieces_of(sources, model.tokenizer)), 2))


def _write(
    args: argparse.Namespace,
    model: "LanguageModel",
    prompt: "np.ndarray",
    tokens: int,
    sampling: "Sampling",
) -> None:
    import numpy as np

    out = args.out
    suffix = out.suffix.lower()
    is_text = suffix not in (".npy", *_SOUND_SUFFIXES)
    if args.stop and not is_text:
        raise UserError(f"--stop applies to text, and not to {out}.")
    paths = [out]
    if args.samples > 1 and suffix != ".npy":
        paths = [out.with_stem(f"{out.stem}-{i + 1}") for i in range(args.samples)]
    for path in paths:
        check_out_file(path, args.prompt_file)
    if is_text:
        samples = model.sample(prompt, args.samples, tokens, sampling, args.stop)
        for path, sample in zip(paths, samples, strict=True):
            files.replace_text(path, sample)
    elif suffix == ".npy":
        ids = model.generate_ids(prompt, tokens, sampling, args.samples)
        with files.replacing(out) as file:
            np.save(file, ids if args.samples > 1 else ids[0])
    else:
        from txl_dist.data.sources.sound import write_codes

        ids = model.generate_ids(prompt, tokens, sampling, args.samples)
        for path, codes in zip(paths, ids, strict=True):
            with files.replacing(path) as file:
                write_codes(file, path, codes, model.tokenizer.sample_rate)
    console.result(f"Wrote {', '.join(map(str, paths))}")


def _harmless(sample: str) -> str:
    """The sample without control characters, which a terminal would act on."""
    if not sys.stdout.isatty():
        return sample
    return "".join(
        "\ufffd" if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in sample
    )
