"""What is compared with what, for each kind of work."""

from txl_dist.bench.contest import Contestant
from txl_dist.bench.peer_environment import PEER_VERSION
from txl_dist.config import Config, override

OURS, PEER = "txl_dist.bench.ours", "txl_dist.bench.peer"
PEER_LABEL = f"transformers {PEER_VERSION}"
PEER_CHUNKS = (512, 1024, 2048)

# On a CPU: two layers of each enwik8 shape.
CPU_SHAPES = {
    "enwik8_12l": ["model.n_layer=2", "train.batch_size=2"],
    "enwik8_24l": ["model.n_layer=2", "train.batch_size=1"],
}

# How many times faster than a sliding window the paper found memory, by attention length.
PAPER_SPEED_UPS = {800: 363, 1800: 773, 2800: 1409, 3800: 1874}


def contestants(task: str, config: Config, peer_python: str | None) -> list[Contestant]:
    """The first is the baseline, and the last is this project as users run it."""
    entrants = []
    if peer_python and task == "evaluate":
        for chunk in dict.fromkeys((config.resolved_eval().tgt_len, *PEER_CHUNKS)):
            label = f"{PEER_LABEL}, chunks of {chunk}"
            options = {"chunk": chunk}
            entrants.append(Contestant(label, f"{PEER}:{task}", config, options, peer_python))
    elif peer_python:
        entrants.append(Contestant(PEER_LABEL, f"{PEER}:{task}", config, python=peer_python))
    plain = override(config, ["model.attention=plain"])
    entrants.append(Contestant("txl_dist, plain attention", f"{OURS}:{task}", plain))
    return [*entrants, Contestant("txl_dist", f"{OURS}:{task}", config)]


def memory_against_sliding(config: Config, attention_length: int) -> list[Contestant]:
    config = override(config, [f"eval.mem_len={attention_length}", "eval.same_length=true"])
    return [
        Contestant("sliding window", f"{OURS}:slide", config),
        Contestant("memory", f"{OURS}:evaluate", config),
    ]
