"""Writes the generated parts of docs/reference: the commands, the config keys and the Python API.

`make docs` runs it, and a test keeps the pages current.
"""

import argparse
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import txl_dist
from txl_dist.cli import COMMANDS, load_command
from txl_dist.config import Config

FOLDER = Path(__file__).parent / "reference"
MARK = "<!-- `make docs` writes the rest of this page from the code. -->\n"

# The classes' public methods. Their other methods are for the package's own use.
METHODS = {
    "LanguageModel": "score score_tokens score_lines loglikelihood loglikelihoods generate "
    "generate_batch sample stream generate_ids features save",
    "TransformerXL": "empty_memory forward logits forward_hidden encode",
    "MemoryTransformer": "empty_memory forward",
    "Memory": "select",
    "Corpus": "split",
    "Lanes": "offset",
    "Tokenizer": "encode decode",
    "Task": "losses mean_loss tail_targets",
    "Loader": "batch state",
    "Layer": "feed_forward project_queries project_rows rotate",
}


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _as_code(text: str) -> str:
    """Help text, with its options and config keys in code type."""
    words = r"--[a-z][\w-]*|\b(?:eval|train|model)\.[a-z_]+(?:=[\w,]*\w)?|\\n"
    return re.sub(rf"`[^`]*`|({words})", lambda m: f"`{m[1]}`" if m[1] else m[0], text)


def commands() -> Iterator[str]:
    for name in COMMANDS:
        _, parser = load_command(name)
        yield f"\n## txl {name}\n"
        for line in (parser.description or "").strip().splitlines():
            yield line if line.startswith("    ") else _as_code(line)
        yield "\n| Argument | Meaning |\n|---|---|"
        for action in parser._actions:
            if action.help != argparse.SUPPRESS and action.dest != "help":
                meaning = _as_code((action.help or "") % vars(action))
                yield f"| `{_cell(_as_typed(action))}` | {_cell(meaning)} |"


def _as_typed(action: argparse.Action) -> str:
    choices = ",".join(map(str, action.choices or ()))
    value = action.metavar or (f"{{{choices}}}" if choices else action.dest.upper())
    if not action.option_strings:
        return f"{value}{' ...' if action.nargs in ('*', '+') else ''}"
    return action.option_strings[0] + ("" if action.nargs == 0 else f" {value}")


def keys() -> Iterator[str]:
    for name, section in Config():
        yield f"\n### {name}\n\n| Key | Default | Meaning |\n|---|---|---|"
        for key, field in type(section).model_fields.items():
            default = json.dumps(field.default).strip('"')
            meaning = field.description or ""
            if get_origin(field.annotation) is Literal:
                meaning += f" One of {', '.join(f'`{c}`' for c in get_args(field.annotation))}."
            yield f"| `{name}.{key}` | `{default}` | {_cell(meaning)} |"


def api() -> Iterator[str]:
    objects = {name: getattr(txl_dist, name) for name in dir(txl_dist)}
    yield "\n## Functions"
    for name, function in objects.items():
        if not inspect.isclass(function):
            yield f"\n### {name}\n\n`{name}{_parameters(function)}`\n\n{_docstring(function)}"
    yield "\n## Classes"
    for name, kind in objects.items():
        if inspect.isclass(kind):
            yield f"\n### {name}\n\n{_docstring(kind)}"
            for method in (getattr(kind, own) for own in METHODS.get(name, "").split()):
                call = f"{name}.{method.__name__}{_parameters(method)}"
                yield f"\n#### `{call}`\n\n{_docstring(method)}"


def _parameters(function: Callable[..., Any]) -> str:
    """Its signature without `self` and the annotations, which name types that are not public."""
    parameters = inspect.signature(function).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return str(inspect.Signature(bare))


def _docstring(documented: Any) -> str:
    """A docstring with Args, Returns and Example sections, as Markdown."""
    text = re.sub(r"docs/reference/(\w+\.md)", r"[\1](\1)", inspect.getdoc(documented) or "")
    summary, *parts = re.split(r"(?m)^(Args|Attributes|Returns|Example):\n", text)
    blocks = [summary.strip()]
    for title, indented in zip(parts[::2], parts[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            code = re.sub(r"(?m)^(>>>|\.\.\.) |  # doctest.*", "", body)
            blocks.append(f"**Example:**\n\n{textwrap.indent(code, '    ')}")
        elif title == "Returns":
            blocks.append(f"**Returns:** {body}")
        else:
            items = re.sub(r"(?m)^([*\w]+): ", r"- `\1`: ", body)
            blocks.append(f"**{title.replace('Args', 'Arguments')}:**\n\n{items}")
    return "\n\n".join(blocks)


def pages() -> dict[Path, str]:
    """Each page as it should be: its own text up to the mark, and then the generated part."""
    made = {"commands.md": commands(), "config.md": keys(), "api.md": api()}
    return {
        FOLDER / name: (FOLDER / name).read_text().partition(MARK)[0]
        + MARK
        + "\n".join(lines)
        + "\n"
        for name, lines in made.items()
    }


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
