"""Reads a YAML config as text, leaving every conversion to the schema.

YAML's own typing would make the folder `2026_01` a number and the rate `1e-4` a string.
"""

from pathlib import Path
from typing import Any

import yaml

from txl_dist.errors import UserError
from txl_dist.text import read_text

DEEPEST_NESTING = 3  # section, key, list item; the bound also defuses recursive aliases


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        root = yaml.compose(read_text(path), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if root is None:
        raise UserError(f"{path} sets nothing. For a preset as it is, give the preset's name.")
    content = _to_text(root, path, depth=0)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold sections such as 'model:' and 'train:'.")
    return content


def _to_text(node: yaml.Node, path: Path, depth: int) -> Any:
    if depth > DEEPEST_NESTING:
        raise UserError(f"{path}, line {node.start_mark.line + 1}: nested deeper than any key.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_to_text(item, path, depth + 1) for item in node.value]
    mapping = {}
    for key, value in node.value:
        name = str(key.value)
        if name in mapping:
            raise UserError(
                f"{path}, line {key.start_mark.line + 1}: '{name}' appears twice. Keep one."
            )
        mapping[name] = _to_text(value, path, depth + 1)
    return mapping
