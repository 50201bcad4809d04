"""Copies the model's own source files into an export, for `trust_remote_code=True`.

transformers wants them in one folder, with relative imports. Nothing else in them changes, so there
is one implementation, with or without txl_dist installed.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from txl_dist.config import build_config
from txl_dist.hf.model import TxlConfig
from txl_dist.hf.settings import stored_settings

ENTRY = "modeling_txl"
AUTO_MAP = {"AutoConfig": f"{ENTRY}.TxlConfig", "AutoModelForCausalLM": f"{ENTRY}.TxlForCausalLM"}
_STOOD_IN_FOR = ("txl_dist.config", "txl_dist.attention.fused", "txl_dist.hf.settings")
_IMPORT = re.compile(r"^from (txl_dist[\w.]*) import", re.MULTILINE)


def add_code(config: TxlConfig, folder: Path) -> None:
    """Writes `hf/model.py` and every module that it needs, and completes the config for them."""
    config.txl, config.txl_derived = stored_settings(build_config(config.txl or {}))
    config.auto_map = AUTO_MAP
    folder.mkdir(parents=True, exist_ok=True)
    modules = ["txl_dist.hf.model"]

    def relative(found: re.Match[str]) -> str:
        module = "txl_dist.hf.stand_ins" if found[1] in _STOOD_IN_FOR else found[1]
        if module not in modules:
            modules.append(module)
        return f"from .{_file_name(module)} import"

    for module in modules:  # which grows on the way
        spec = find_spec(module)
        assert spec and spec.origin
        source = _IMPORT.sub(relative, Path(spec.origin).read_text("utf-8"))
        (folder / f"{_file_name(module)}.py").write_text(source, "utf-8")


def _file_name(module: str) -> str:
    return ENTRY if module == "txl_dist.hf.model" else module.replace(".", "_")
