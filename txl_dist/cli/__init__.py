"""The `txl` command. Each file here is one command: it parses, calls and prints.

Commands import torch only once they run, so that `--help` and mistakes are answered at once.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from txl_dist import console, urls
from txl_dist.cli.ranks import report_once
from txl_dist.config.load import keys_named
from txl_dist.errors import (
    RunError,
    TxlError,
    UserError,
    did_you_mean,
    explain_os_error,
    is_out_of_memory,
)

# Each command's module in this package.
COMMANDS = {
    "train": "train",
    "status": "status",
    "compare": "compare",
    "prepare": "prepare",
    "eval": "evaluate",
    "generate": "generate",
    "features": "features",
    "export": "export",
    "import": "import_",
    "lm-eval": "lm_eval",
    "plan": "plan",
    "check": "check",
    "bench": "bench",
    "recall": "recall",
    "recl": "recl",
    "attention": "attention",
}
OUT_OF_MEMORY = (
    "Out of memory. Lower the lengths, eval.lanes or --samples. In training, lower "
    "train.micro_batch_size, raise engine.zero_stage, or set model.activation_checkpointing=true."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: --([\w-]+)", message)
        keys = keys_named(unknown[1].replace("-", "_")) if unknown else []
        hint = f"To set a config key, write {keys[0]}=VALUE. " if keys else ""
        raise UserError(f"{message}. {hint}See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115 (None if it was closed)
    console.log_to_stderr()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except TxlError as error:
        return report_once(error)
    except BrokenPipeError:  # as in `txl generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return report_once(explain_os_error(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return report_once(RunError(OUT_OF_MEMORY))
    except KeyboardInterrupt:
        return 130


def _dispatch(argv: list[str]) -> int:
    for word in argv:
        urls.hide(word)
    if not argv or argv[0] in ("-h", "--help"):
        console.result(_overview())
        return 0
    if argv[0] == "--version":
        console.result(f"txl_dist {version('txl_dist')}")
        return 0
    if argv[0].startswith("--local_rank=") and len(argv) > 1:  # from `deepspeed --module`
        argv = argv[1:]
    name, *arguments = argv
    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'. {did_you_mean(name, COMMANDS)}")
    command, parser = load_command(name)
    if name == "lm-eval":  # all but its own arguments go to the harness
        return command.run(*parser.parse_known_args(arguments)) or 0
    return command.run(parser.parse_intermixed_args(arguments)) or 0


def load_command(name: str) -> tuple[ModuleType, argparse.ArgumentParser]:
    """A command's module, and the parser of its arguments."""
    command = import_module(f"{__name__}.{COMMANDS[name]}")
    parser = _Parser(
        prog=f"txl {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    return command, parser


def _overview() -> str:
    lines = ["usage: txl COMMAND ...", "", "Train and use Transformer-XL language models.", ""]
    for name, module in COMMANDS.items():
        summary = (import_module(f"{__name__}.{module}").__doc__ or "").partition("\n")[0]
        lines.append(f"  {name:<10} {summary}")
    return "\n".join(
        [*lines, "", "Run `txl COMMAND --help` for a command's options, or `txl --version`."]
    )
