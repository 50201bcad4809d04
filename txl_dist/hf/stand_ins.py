"""In an exported model, this takes the place of the modules that need more than torch.

The export has checked its settings, and stores them with all that follows from them.
"""

from types import SimpleNamespace
from typing import Any

CompressConfig = EvalConfig = ModelConfig = SimpleNamespace
plugins = triton_attention = None  # an export uses neither a user's layer nor our GPU kernel


class Config(SimpleNamespace):
    def resolved_eval(self) -> SimpleNamespace:
        return SimpleNamespace(**vars(self.eval), lengths=(self.eval.tgt_len, self.eval.mem_len))


def settings_of(values: dict[str, Any], derived: dict[str, Any]) -> Config:
    sections: dict[str, SimpleNamespace] = {}
    for key, value in (values | derived).items():
        section, name = key.split(".")
        setattr(sections.setdefault(section, SimpleNamespace()), name, value)
    model = sections["model"]
    model.cluster_ranges = [range(*ends) for ends in model.cluster_ranges]
    return Config(**sections)
