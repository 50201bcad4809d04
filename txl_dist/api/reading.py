"""Which text a function reads, and how."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from txl_dist.errors import UserError


def _as_several(value: Any) -> list[str]:
    return [str(own) for own in ([value] if isinstance(value, str | Path) else value)]


Several = Annotated[tuple[Any, ...], BeforeValidator(_as_several)]  # of names; one may stand alone


class Reading(BaseModel):
    """How a user's files are read. docs/reference/data.md has the rules."""

    model_config = ConfigDict(extra="forbid")

    encoding: str | None = None
    text_field: Several = ()
    prompt_field: Several = ()
    skip_bad_records: bool = False
    raw: bool = False

    def for_sources(self) -> dict[str, Any]:
        """As `Sources` takes them."""
        if self.raw and (self.text_field or self.prompt_field or self.skip_bad_records):
            raise UserError(
                "--raw reads no records, so --text-field, --prompt-field and --skip-bad-records "
                "do not apply."
            )
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise UserError(
                f"There is no text encoding '{self.encoding}'. Try utf-8 or cp1252."
            ) from None
        own = {name: getattr(self, name) for name in Reading.model_fields}
        return own | {"text_field": self.text_field or None}


class TextChoice(Reading):
    """A file, or a split of a corpus. By default it is the model's own validation split."""

    text: str | Path | None = None  # as a Path, "" would be the current folder
    split: Literal["valid", "test"] | None = None
    data: Any = None  # a corpus's folder or URL
