"""The passkey test (Mohtashami and Jaggi 2023): a key is stated, text follows, and it is asked for.

lead-in | the pass key is 73104 | filler | the pass key is 73104
                          <--------- distance ---------->
"""

import string
from typing import NamedTuple

import numpy as np

from txl_dist.data.corpus import ArrayTokens, Tokens
from txl_dist.data.tokenizers import Tokenizer
from txl_dist.errors import UserError
from txl_dist.inference.continuations import score_continuations
from txl_dist.inference.language_model import LanguageModel
from txl_dist.inference.streams import receptive_field

CUE = " the pass key is"
KEY_LENGTH = 5
FILLER = " the river runs down to the sea and the boats go out with the tide"


class Reach(NamedTuple):
    """Distances in tokens."""

    memory: int  # up to which a layer always sees a token, as a row of its memory
    segment: int  # which may add to that
    all_layers: int  # beyond which no token has any effect, apart from the sinks


def reach_of(model: LanguageModel) -> Reach:
    shape, compress = model.config.model, model.config.compress
    settings = model.config.resolved_eval()
    tgt_len, mem_len = settings.lengths
    memory = mem_len + compress.rate * (settings.cmem_len or 0)
    without_sinks = shape.model_copy(update={"sink_len": 0})
    deep = receptive_field(
        without_sinks, compress.model_copy(update={"function": "mean"}), settings
    )
    return Reach(memory, tgt_len, deep + tgt_len * (not settings.sliding))


class Passkeys:
    """Draws keys that a vocabulary can spell: digits, or else letters, or else any tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        alphabets = (string.digits, string.ascii_lowercase) * (tokenizer.content == "text")
        spelled = (own for own in alphabets if tokenizer.can_spell(f"{CUE} {own}".encode()))
        self._alphabet = next(spelled, "")
        self.guessing_loss = KEY_LENGTH * float(np.log(len(self._alphabet) or len(tokenizer)))

    def draw(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the cue, and of a key."""
        if not self._alphabet:
            ids = generator.integers(len(self._tokenizer), size=2 * KEY_LENGTH)
            return ids[:KEY_LENGTH], ids[KEY_LENGTH:]
        key = "".join(generator.choice(list(self._alphabet), KEY_LENGTH))
        text = f"{CUE} {key}".encode()
        ids = self._tokenizer.encode(text)
        (in_cue,) = self._tokenizer.tokens_before(text, [len(text) - KEY_LENGTH])
        return ids[:in_cue], ids[in_cue:]

    def plain_filler(self) -> Tokens:
        """One sentence, for a model that has no corpus. Reads wrap around its end."""
        if not self._alphabet or not self._tokenizer.can_spell(FILLER.encode()):
            raise UserError("This model needs text to put after the key. Give --text or --data.")
        return ArrayTokens(self._tokenizer.encode(FILLER))


def recall_at(
    model: LanguageModel, keys: Passkeys, filler: Tokens, distance: int, trials: int, seed: int
) -> dict[str, float]:
    """The share of keys that greedy decoding gives back whole, and their mean loss in nats.

    Every distance gets the same keys. The lead-in varies, so that they meet a segment anywhere, and
    it is too long for a key to become an attention sink.
    """
    settings = model.config.resolved_eval()
    generator = np.random.default_rng(seed)
    texts = []
    for _ in range(trials):
        cue, key = keys.draw(generator)
        if (between := distance - len(cue) - len(key)) < 0:
            raise UserError(f"A distance must be at least {distance - between}, not {distance}.")
        lead_in = model.config.model.sink_len + int(generator.integers(settings.lengths[0]))
        text = filler.read(int(generator.integers(len(filler))), lead_in + between)
        # A document's end would tell the model to forget the key.
        text = np.resize(text[~np.isin(text, model.tokenizer.added_ids)], len(text))
        before = model.tokenizer.with_opening(text[:lead_in])
        ids = np.concatenate([before, cue, key, text[lead_in:], cue, key])
        texts.append((ids, len(ids) - len(key)))
    scores = score_continuations(model.model, settings, texts)
    return {
        "distance": distance,
        "recalled": sum(score.is_greedy for score in scores) / trials,
        "key_loss": -sum(score.loglikelihood for score in scores) / trials,
    }
