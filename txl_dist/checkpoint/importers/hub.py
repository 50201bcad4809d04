"""Downloads a pretrained model from the Hugging Face Hub, into the Hub's own cache."""

import re
from pathlib import Path

from txl_dist.checkpoint.importers.pretrained import config_values
from txl_dist.errors import UserError, needing_extra, one_line

_SETTINGS = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def is_hub_name(path: Path) -> bool:
    """Whether it has the form `owner/name`, and no folder here is named `owner`."""
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path))
    return bool(is_name) and not path.parent.exists()


def download(name: str) -> Path:
    """The model's folder. Its weights come only once its config is accepted, and its code never."""
    with needing_extra("hf"):
        import transformers  # noqa: F401 (it reads the config)
        from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=["config.json", *patterns]))
        except Exception as error:  # the errors of its HTTP library share no base with its own
            raise UserError(
                f"There is no folder {name}, and the Hugging Face Hub did not give that model "
                f"({one_line(error)}). A gated one needs `hf auth login`."
            ) from None

    config_values(fetch() / "config.json", name)
    folder = fetch(*_SETTINGS, "model*.safetensors", "model.safetensors.index.json")
    return folder if any(folder.glob("model*.safetensors")) else fetch("pytorch_model*.bin*")
