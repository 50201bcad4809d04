"""Records that hold prompts and answers: a prompt with its completion, or a chat's messages."""

from collections.abc import Callable
from typing import Any, NamedTuple

Message = dict[str, Any]
Template = Callable[..., str]  # a tokenizer's `Conventions.render_chat`
_MARK = "\ue000"  # a character that no template writes


class Exchange(NamedTuple):
    """A text whose parts are a prompt, an answer, a prompt and so on."""

    parts: list[bytes]
    is_chat: bool = False  # then it has its special tokens already
    whole_chat: bytes = b""  # if the chat became several exchanges, which must share a split


def is_chat(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in value)


def exchanges_of(messages: list[Any], template: Template, first: int = 0) -> list[Exchange]:
    """A chat, whose answers are the assistant's messages from the `first` on.

    Some templates rewrite earlier turns, as by dropping their reasoning. Each answer must follow
    just what it would follow in use, so such a chat becomes several exchanges.
    It raises a `ValueError` that says what is wrong with the chat.
    """
    messages = list(map(_checked, messages))
    turns = [i for i, own in enumerate(messages) if own["role"] == "assistant" and i >= first]
    if not turns or turns[0] == 0:
        raise ValueError("has no message of the assistant that follows a prompt")
    texts: list[list[str]] = []
    for turn in turns:
        prompt = template(messages[:turn], asks_for_answer=True)
        if not (texts and prompt.startswith("".join(texts[-1]))):
            texts.append([])
        new = prompt[sum(map(len, texts[-1])) :]
        texts[-1] += [new, _answer(messages[: turn + 1], prompt, template)]
    whole = template(messages).encode() if len(texts) > 1 else b""
    return [Exchange([part.encode() for part in parts], True, whole) for parts in texts]


def _answer(messages: list[Message], prompt: str, template: Template) -> str:
    """The last message as the model should write it. It stops before a line end that follows."""
    whole = template(messages).rstrip()
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    # The template has moved something, as Mistral's does with the system message.
    before, found, _ = template([*messages[:-1], messages[-1] | {"content": _MARK}]).rpartition(
        _MARK
    )
    before = before if prompt[-1:].isspace() else before.rstrip()
    if not (found and whole.startswith(before)):
        raise ValueError(
            f"has an answer that the chat template changes, in message {len(messages)}"
        )
    return whole[len(before) :]


def _checked(message: object) -> Message:
    """With its content as one string, and without the nulls that Parquet gives absent fields."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise ValueError("has a message without a role")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        texts: list[Any] = [
            part.get("text") if isinstance(part, dict) else part for part in content
        ]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ValueError("has a message whose content is not text")
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"role": message["role"].strip().lower(), "content": content}
