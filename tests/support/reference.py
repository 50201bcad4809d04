"""Opens the files in tests/reference."""

import json
from dataclasses import dataclass

from safetensors import safe_open

from tests.support.samples import ROOT
from txl_dist.checkpoint.importers.original import from_original
from txl_dist.config import ModelConfig
from txl_dist.model import TransformerXL

FOLDER = ROOT / "tests" / "reference"
CASES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))


@dataclass
class Case:
    settings: dict
    tensors: dict

    @classmethod
    def named(cls, name):
        with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return cls(json.loads(file.metadata()["config"]), tensors)

    def under(self, prefix):
        found = self.tensors.items()
        return {k.removeprefix(prefix): v.float() for k, v in found if k.startswith(prefix)}

    def model(self, **changes):
        shared = {k: v for k, v in self.settings.items() if k in ModelConfig.model_fields}
        own = {"tie_projs": any(shared["tie_projs"]), "vocab_size": self.settings["n_token"]}
        own["positions"] = {0: "relative", 2: "vaswani"}[self.settings["attn_type"]]
        config = ModelConfig(**shared | own | changes, dropout=0.0)
        return TransformerXL(config, weights=from_original(self.under("weight/"), config))

    @property
    def lengths(self):
        return self.settings["tgt_len"], self.settings["mem_len"]

    @property
    def window(self):
        clamp_len = self.settings["clamp_len"]
        return {
            "same_length": self.settings["same_length"],
            "clamp_len": clamp_len if clamp_len > 0 else None,
        }
