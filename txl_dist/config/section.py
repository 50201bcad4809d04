"""What the sections of a config share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
CODE_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")  # such as my_pkg.layers:MyLayer


def unquoted(name: Any) -> Any:
    return name.strip("'\"") if isinstance(name, str) else name


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
