"""What a pretrained model's folder says of its tokenizer, beside `tokenizer.json`."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from txl_dist import files
from txl_dist.errors import UserError, needing_extra, one_line

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Conventions(BaseModel):
    """A tokenizer's special tokens and chat template. They are no part of its fingerprint."""

    model_config = ConfigDict(frozen=True)

    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    chat_template: str | None = None
    stop_ids: tuple[int, ...] = ()  # at which transformers ends a generation

    @classmethod
    def in_folder(cls, folder: Path) -> "Conventions":
        template = folder / "chat_template.jinja"
        try:
            stated = read_settings(folder / "special_tokens_map.json")
            stated |= read_settings(folder / "tokenizer_config.json")
            values = {name: stated.get(name) for name in (*SPECIAL_TOKENS, "chat_template")}
            values = {k: v["content"] if isinstance(v, dict) else v for k, v in values.items()}
            if template.is_file():
                values["chat_template"] = files.read_text(template)
            elif isinstance(several := values["chat_template"], list):
                values["chat_template"] = {t["name"]: t["template"] for t in several}.get("default")
            stop = read_settings(folder / "generation_config.json").get("eos_token_id")
            return cls(**values, stop_ids=(stop,) if isinstance(stop, int) else stop or ())
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The tokenizer's settings in {folder} are damaged ({error})."
            ) from None

    def render_chat(
        self, messages: Sequence[dict[str, Any]], asks_for_answer: bool = False, tools: Any = None
    ) -> str:
        """A chat as the model reads it. It raises a `ValueError` if the template refuses it."""
        renderer = _renderer(self)
        try:
            return renderer.apply_chat_template(
                list(messages), tools=tools, tokenize=False, add_generation_prompt=asks_for_answer
            )
        except Exception as error:  # whatever the template raises
            raise ValueError(f"does not suit the chat template ({one_line(error)})") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    try:
        return dict(json.loads(files.read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.") from None


@cache
def _renderer(conventions: Conventions) -> Any:
    """transformers renders a template in Jinja's sandbox. That needs no vocabulary."""
    with needing_extra("hf"):
        from transformers import PreTrainedTokenizerFast
    from tokenizers import Tokenizer, models

    settings = conventions.model_dump(exclude={"stop_ids"}, exclude_none=True)
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **settings)
