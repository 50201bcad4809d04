"""A recall task that only compressed memory can solve: python examples/recall.py

Each episode shows a symbol, goes on with filler, and then asks for the symbol. The question comes
later than the plain model can reach, but within the compressive model's reach.
"""

import torch
from torch import Tensor

from txl_dist import CompressConfig, ModelConfig, TransformerXL

SYMBOLS = 8
FILLER = 8
QUESTION = 9
TGT_LEN = MEM_LEN = 8
LAYERS = 2
GAP = 36  # the plain model reaches 2 * 8 + 8 = 24 tokens at most
STEPS = 1500
LANES = 32


def episodes(count: int) -> Tensor:
    """[LANES, tokens]. An episode's length is odd, so it meets the segments at every offset."""
    symbols = torch.randint(SYMBOLS, (LANES, count, 1))
    wait = torch.tensor([FILLER] * GAP + [QUESTION]).expand(LANES, count, -1)
    return torch.cat([symbols.expand(-1, -1, 3), wait, symbols], dim=2).flatten(1)


def loss_on_answers(compress: CompressConfig) -> float:
    """Trains on fresh episodes. Returns the answers' mean loss over the last tenth of the steps."""
    torch.manual_seed(0)
    shape = {"n_layer": LAYERS, "d_model": 32, "n_head": 2, "d_head": 16, "d_inner": 64}
    config = ModelConfig(**shape, vocab_size=10, dropout=0.0, init_std=0.1)  # type: ignore[arg-type]
    model = TransformerXL(config, compress=compress)
    adam = torch.optim.Adam(model.parameters(), 2e-3)
    memory = model.empty_memory(LANES, MEM_LEN)
    segments = episodes(STEPS * TGT_LEN // GAP).unfold(1, TGT_LEN + 1, TGT_LEN).unbind(1)
    answers = []
    for step, segment in enumerate(segments[:STEPS]):
        nll, memory, auxiliary = model(segment[:, :-1], segment[:, 1:], memory)
        adam.zero_grad()
        (nll.mean() + sum(auxiliary.values())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        adam.step()
        if step >= 0.9 * STEPS:
            answers.append(nll.detach()[segment[:, :-1] == QUESTION])
    return float(torch.cat(answers).mean())


if __name__ == "__main__":
    print(f"{'guessing':<12} {torch.tensor(SYMBOLS).log():.3f} nats an answer")
    for name, cmem_len in (("plain", 0), ("compressive", 12)):
        print(f"{name:<12} {loss_on_answers(CompressConfig(cmem_len=cmem_len, rate=4)):.3f}")
