"""Estimates a rank's memory, to choose the micro-batch. docs/performance.md checks the estimate."""

import math
from bisect import bisect_right
from dataclasses import astuple, dataclass

from txl_dist.attention.choose import head_width, usual_attention
from txl_dist.config import Config
from txl_dist.data.lanes import even_passes, lanes_of_rank
from txl_dist.errors import UserError
from txl_dist.model.adaptive import COMPILED_LOGITS_AT_ONCE, LOGITS_AT_ONCE
from txl_dist.model.counts import count_parameters
from txl_dist.model.ops import DTYPES

USABLE_SHARE = 0.85  # the rest is for fragmentation and the estimate's own error
HOPELESS = 4  # times the capacity: far more than the estimate errs by
CPU_RUNTIME = 0.8 * 2**30
GPU_RUNTIME = 2 * 2**30  # libraries, and buffers for reducing and saving


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank."""

    weights: float  # with their gradients
    optimizer: float
    activations: float
    recurrent_memory: float
    runtime: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class Placement:
    """The ranks that a run would have."""

    world_size: int
    precision: str
    on_gpu: bool
    nodes: int = 1

    @property
    def ranks_per_node(self) -> int:
        return math.ceil(self.world_size / self.nodes)


def replica_count(config: Config, nodes: int) -> int:
    return nodes if config.train.replicas == "nodes" else config.train.replicas


def ranks_in_a_replica(config: Config, place: Placement) -> int:
    """The ranks among which ZeRO shards."""
    return max(place.world_size // replica_count(config, place.nodes), 1)


def most_lanes(config: Config, place: Placement) -> int:
    """The lanes of the busiest rank, which sets the memory and the time that a step needs."""
    return len(lanes_of_rank(config.train.batch_size, 0, place.world_size))


def uses_autocast(config: Config) -> bool:
    return config.engine.zero_stage == 0 or config.engine.name == "fairscale"


def stored_bytes(config: Config, place: Placement) -> int:
    """The size of an element of the working weights, and of the memory."""
    return 4 if place.precision == "fp32" or uses_autocast(config) else 2


def estimate(config: Config, place: Placement, micro_batch_size: int) -> Footprint:
    model = config.model
    stage = config.engine.zero_stage
    parameters = count_parameters(config)
    compute = 4 if place.precision == "fp32" else 2
    autocast = uses_autocast(config)
    stored = stored_bytes(config, place)

    ranks = ranks_in_a_replica(config, place)
    weights = stored * parameters / (ranks if stage == 3 else 1)
    gradients = stored * parameters / (ranks if stage >= 2 else 1)
    if micro_batch_size < most_lanes(config, place) or config.optim.update_every > 1:
        gradients *= 4 / stored  # their sum is in fp32
    # Adam's moments; ZeRO adds a master copy and, during the update, a flat fp32 gradient.
    optimizer = (8 if autocast else 16) * parameters / (ranks if stage else 1)
    if config.optim.name == "muon":  # the owner's whole copy and its gradient, but one moment
        optimizer += 4 * parameters / ranks
    if ranks < place.world_size:  # synchronised weights, momentum, and a 16-bit change and sum
        optimizer += 12 * parameters / ranks
    if place.on_gpu and config.engine.offload != "none":
        optimizer = 0
    if place.on_gpu and config.engine.offload == "all":
        weights = 0

    lanes = most_lanes(config, place)
    remembered = config.train.mem_len + config.compress.cmem_len
    memory_per_lane = stored * model.n_layer * remembered * model.d_model
    # Autocast also holds 16-bit copies of the weights, and an fp32 residual stream.
    casts = compute * parameters if stored > compute else 0
    activations = _activations(config, place, micro_batch_size, compute, stored)
    return Footprint(
        weights + gradients + casts,
        optimizer,
        activations,
        (lanes + micro_batch_size) * memory_per_lane,  # a micro-batch's next memory too
        GPU_RUNTIME if place.on_gpu else CPU_RUNTIME,
    )


def _attention(config: Config, place: Placement) -> str:
    if (requested := config.model.requested_attention) != "auto":
        return requested
    device_type = "cuda" if place.on_gpu else "cpu"
    return usual_attention(device_type, DTYPES[place.precision], head_width(config.model))


def _bytes_for_a_score(
    attention: str, queries: int, keys: int, dropout: bool, compute: int, stored: int
) -> tuple[float, float]:
    """Those kept for the backward pass, and those needed only while one layer runs."""
    if attention == "tiled":
        return 4 * (keys - queries / 2 + 32) / keys, 0
    if attention == "triton":
        return compute, 4 * compute
    if attention == "sdpa" and not dropout:
        return compute, 8 * stored
    return stored + compute + 1, 8 * stored  # the probabilities before and after dropout; its mask


def _activations(config: Config, place: Placement, lanes: int, compute: int, stored: int) -> float:
    model = config.model
    T = config.train.tgt_len
    K = config.compress.cmem_len + config.train.mem_len + T
    d_heads = model.n_head * model.d_head
    name = _attention(config, place)
    tiled = name == "tiled"
    kept, passing = _bytes_for_a_score(name, T, K, model.dropatt > 0, compute, stored)
    if model.positions == "rotary" and name == "sdpa" and not model.dropatt:
        kept, passing = compute / model.n_head, 0  # the heads' one mask
    scores = model.n_head * T * K
    attention = (4 if tiled else compute) * (3 * T + 2 * K) * d_heads + kept * scores
    rows = T * (4 * stored * model.d_model + compute * model.d_inner)
    further = {"relu": 0, "squared_relu": 1, "swiglu": 3}[model.activation]
    rows += T * compute * model.d_inner * further
    rows += T * compute * 14 * model.d_model * (model.gating != "none")
    masks = T * (2 * model.d_model + model.d_inner) if model.dropout else 0
    layer = attention + rows + masks

    layers = model.n_layer * layer
    if model.activation_checkpointing:
        layers = model.n_layer * stored * T * model.d_model + layer
    if config.compress.cmem_len:  # the reconstruction loss keeps its queries and its outputs
        layers += model.n_layer * T * d_heads * (3 * compute + 4)
    # Logits, log-probabilities and a gradient, in fp32. About a tenth of words are in a tail.
    head, *tails = map(len, model.cluster_ranges)
    softmax: float = 12 * min(lanes * T * head, LOGITS_AT_ONCE)
    if config.wants_compilation(place.on_gpu):  # only the logits and their gradient, but more
        softmax = max(softmax, 2 * compute * min(lanes * T * head, COMPILED_LOGITS_AT_ONCE))
    softmax += sum(12 * min(lanes * T * 0.1 / len(tails) * size, LOGITS_AT_ONCE) for size in tails)
    return lanes * (layers + passing * scores) + softmax


def largest_micro_batch(config: Config, place: Placement, capacity: float) -> int | None:
    """The size that needs the fewest passes and fits in `capacity` bytes, if any does."""
    lanes = most_lanes(config, place)
    if estimate(config, place, lanes).total <= USABLE_SHARE * capacity:
        return lanes  # a single pass has no sum to keep, so it may fit where two do not
    fitting = bisect_right(
        range(1, lanes),
        USABLE_SHARE * capacity,
        key=lambda size: estimate(config, place, size).total,
    )
    return even_passes(config.train.batch_size, place.world_size, fitting)[1] if fitting else None


def check_possible(config: Config, place: Placement, capacity: float) -> None:
    """Refuses a run that is far too large for `capacity` bytes, even one lane at a time."""
    needed = estimate(config, place, 1).total
    if needed > HOPELESS * capacity:
        raise UserError(
            f"With {count_parameters(config):,} parameters and these lengths, a rank needs about "
            f"{needed / 2**30:,.0f} GiB, but has {capacity / 2**30:,.0f} GiB. Lower the sizes, or "
            "use more ranks and a higher engine.zero_stage. `txl plan` sizes another machine."
        )
