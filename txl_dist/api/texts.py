"""Opens the text that a model is to read."""

from pathlib import Path
from typing import Any

from txl_dist.api.reading import Reading, TextChoice
from txl_dist.checkpoint.format import UNRECORDED
from txl_dist.config import DataConfig
from txl_dist.data.corpus import Corpus, MissingCorpusError, Tokens
from txl_dist.data.locate import BUILTIN, open_data
from txl_dist.data.mixture import parts_of
from txl_dist.data.prepare.tokenize import sources_of, tokenize_sources
from txl_dist.errors import UserError
from txl_dist.inference.language_model import LanguageModel
from txl_dist.urls import public_url


def read_tokens(path: str | Path, reading: Reading, model: LanguageModel) -> Tokens:
    sources = sources_of(path, model.tokenizer, **reading.for_sources())
    return tokenize_sources(sources, model.tokenizer)


def open_text(model: LanguageModel, choice: TextChoice) -> tuple[Tokens, dict[str, Any]]:
    """The tokens, and what to report of them."""
    if choice.text is not None and (choice.split or choice.data):
        raise UserError("--text replaces --split and --data. Give one or the other.")
    if choice.text is not None:
        return read_tokens(choice.text, choice, model), {"text": str(choice.text)}
    if not (choice.data or model.config.data.path):
        raise UserError("This model names no single corpus. Give --data DIR or --text FILE.")
    if choice.data:
        corpus = _open_data(
            model.config.data.model_copy(update={"path": str(choice.data), "mix": None})
        )
    else:
        (corpus,) = own_corpora(model)
    if corpus.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"{corpus.location} and the model have different vocabularies. "
            f"Prepare the text with: txl prepare ... --vocab {model.source or 'MODEL'}"
        )
    text, about = open_split(corpus, choice.split)
    return text, about | {"data": public_url(str(choice.data or model.config.data.paths[0]))}


def own_corpora(model: LanguageModel) -> list[Corpus]:
    """What the model was trained on. With other splits, its training text could be scored."""
    data = model.config.data
    lanes = model.config.train.batch_size
    whole = _open_data(data, lanes)
    corpora = [part.corpus for part in parts_of(whole, lanes)]
    has_changed = model.corpus_fingerprint not in (None, whole.fingerprint)
    if model.corpus_fingerprint == UNRECORDED:  # a corpus of a later version cannot be its own
        is_fixed = data.path == BUILTIN or whole.dataset
        has_changed = not is_fixed and any(own.manifest["version"] >= 3 for own in corpora)
    if has_changed:
        raise UserError(
            f"The corpus at {', '.join(data.paths)} is not the one that the model was trained on, "
            "so the model may have seen its held-out text. To score it all the same, give --data."
        )
    return corpora


def open_split(corpus: Corpus, split: str | None) -> tuple[Tokens, dict[str, Any]]:
    split = split or "valid"
    about = {"data": public_url(corpus.location), "split": split}
    about |= {"dataset" if key == "name" else key: value for key, value in corpus.dataset.items()}
    if "words" in about:
        about["words"] = corpus.dataset["words"][split]
    return corpus.split(split), about


def _open_data(data: DataConfig, lanes: int = 1) -> Corpus:
    try:
        return open_data(data, lanes)
    except MissingCorpusError:
        raise UserError(
            f"There is no corpus at {' or '.join(data.paths)}. Give --data DIR or --text FILE."
        ) from None
