"""The config keys, with their types, defaults and meanings. `model.py` has the model's own."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from txl_dist.config.limits import LIMITS
from txl_dist.config.model import CompressConfig, ModelConfig
from txl_dist.config.section import CODE_NAME, Fraction, Section, Text, unquoted
from txl_dist.urls import public_url

Precision = Literal["auto", "fp32", "bf16", "fp16"]
OPTIMIZERS = ("adam", "adamw", "muon")


class RunConfig(Section):
    """The `run` keys: where a run is kept, and how it starts."""

    dir: Text = "runs/default"
    """The run folder. By default it is `runs/NAME`, after the preset or the YAML file."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1111
    """Decides the initial weights, where the lanes start and every dropout mask."""
    init_from: Text | None = None
    """A model whose weights start a new run, for fine-tuning."""
    branch_from: Text | None = None
    """A checkpoint that a new run continues from, with its step, optimizer state and memory."""
    deterministic: bool = False
    """Use only deterministic algorithms on a GPU. Runs on a CPU are always deterministic."""
    timeout_s: Annotated[float, Field(ge=5)] = 300
    """The job exits within this time if a rank is unreachable, or if no rank makes progress."""
    resume_from: PositiveInt | None = None
    """Go back to this step's checkpoint, and move later checkpoints and logs to `set-aside/`. A
    restart with the same command does not go back again."""
    skip_steps: NonNegativeInt = 0
    """On resuming, skip the text of this many steps. The learning-rate schedule is unchanged, and a
    restart with the same command does not skip again."""


class DataConfig(Section):
    """The `data` keys: the corpus."""

    path: Text | None = None
    """The corpus: a folder made by `txl prepare`, or its URL. `builtin:python` is the source of
    Python's standard library."""
    mix: Annotated[dict[Text, PositiveFloat], Field(min_length=1)] | None = None
    """Several corpora and their weights, such as `data/a:3,data/b:1`. In YAML it can also be
    a mapping from folders to weights. It replaces `path`."""
    dataset: Text | None = None
    """The benchmark that the error message tells you to prepare if `path` does not exist."""
    cache_dir: Text | None = None
    """Where each node caches a corpus that it reads from a URL. By default it is
    `$TXL_SHARD_CACHE`, or else `~/.cache/txl_dist/shards`."""
    cache_gib: PositiveFloat = 32
    """The largest size of that cache, in GiB."""

    @property
    def paths(self) -> list[str]:
        return list(self.mix or filter(None, [self.path]))


class TrainConfig(Section):
    """The `train` keys: the batch, the lengths and the number of steps."""

    steps: PositiveInt = 100_000
    """Steps in the whole run. Each reads one segment from every lane."""
    tokens: PositiveInt | None = None
    """Train on this many tokens, rounded up to whole steps. It replaces `steps`."""
    epochs: PositiveFloat | None = None
    """Make this many passes over the training text. It replaces `steps`."""
    batch_size: PositiveInt = 32
    """The number of lanes over all ranks. A step has `batch_size * tgt_len` tokens."""
    micro_batch_size: PositiveInt | Literal["auto"] = "auto"
    """The most lanes in one forward pass. A rank that has more accumulates gradients. `auto` makes
    the fewest passes that fit in memory."""
    replicas: PositiveInt | Literal["nodes"] = 1
    """Copies of the model that train separately and exchange their changes now and then, for a slow
    network. `nodes` makes one on each node."""
    sync_every: PositiveInt = 30
    """Replicas exchange their changes once in this many steps."""
    sync_delay: NonNegativeInt | None = None
    """How many steps replicas train on while an exchange is under way. By default it is a sixth of
    `sync_every`."""
    tgt_len: PositiveInt = 512
    """Tokens in a segment."""
    mem_len: NonNegativeInt = 512
    """How many of its latest inputs each layer keeps as memory."""
    stop_at: PositiveInt | None = None
    """Save and exit at this step. The schedule is unchanged."""
    within_documents: bool = False
    """Attention stops at the start of the document that a token is in."""
    half_loss: bool = False
    """Train on the later half of each segment only, as the paper's ablations do."""
    max_skipped_steps: PositiveInt = 50
    """After this many non-finite steps in a row, the run stops as diverged."""
    divergence_ratio: NonNegativeFloat = 2.0
    """The loss counts as blown up only above this multiple of its best running mean. 0 turns the
    check off."""
    divergence_steps: PositiveInt = 200
    """After the loss has stayed blown up for this many steps, the run stops as diverged."""

    @property
    def delay(self) -> int:
        return self.sync_every // 6 if self.sync_delay is None else self.sync_delay


class OptimConfig(Section):
    """The `optim` keys: the optimizer and its schedule."""

    name: Annotated[Text, BeforeValidator(unquoted)] = "adam"
    """The optimizer: `adam`, `adamw`, `muon`, or a function of your own such as `my_pkg:make`."""
    lr: NonNegativeFloat = 2.5e-4
    """The peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises to `lr`."""
    warmup_from: NonNegativeFloat = 0.0
    """The rate that the warm-up starts from."""
    schedule: Literal["cosine", "inv_sqrt", "constant", "wsd"] = "cosine"
    """The learning rate after the warm-up. `wsd` holds it, and then decays it linearly."""
    decay_steps: PositiveInt | None = None
    """The length of the decay. By default, `cosine` takes all the steps after the warm-up."""
    decay_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of the run that `wsd` decays for, unless `decay_steps` is set."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    min_lr_ratio: Fraction = 0.0
    """That final rate as a share of `lr`. It applies if `min_lr` is 0."""
    clip: NonNegativeFloat = 0.25
    """The largest global gradient norm; 0 turns clipping off."""
    spike_threshold: NonNegativeFloat = 0.0
    """Skip an update whose gradient norm is this many standard deviations above the recent ones. 0
    turns that off, and 6 is a good value to try."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay, on every parameter. `adam` adds it to the gradient, while `adamw` and `muon`
    shrink the weights directly."""
    update_every: PositiveInt = 1
    """Update the weights only once in this many steps, with their mean gradient. Saves and stops
    wait for the next update."""
    update_every_after: NonNegativeInt = 0
    """`update_every` applies only after this step."""
    average_after: PositiveInt | None = None
    """After this step, keep the mean of the weights. Evaluation and export then use the mean."""
    average_lr: NonNegativeFloat | None = None
    """A constant learning rate after `average_after`, in place of the schedule."""
    beta1: Fraction = 0.9
    """Decay of Adam's first moment."""
    beta2: Fraction = 0.999
    """Decay of Adam's second moment."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    momentum: Fraction = 0.95
    """Muon's momentum."""
    adam_lr_ratio: NonNegativeFloat = 1.0
    """With `muon`, the rate of embeddings, biases and norms as a multiple of `lr`."""
    only_compressors: bool = False
    """Train the compression functions alone. All other weights stay as they are."""
    outer_lr: PositiveFloat = 1.0
    """With replicas, the learning rate of the update that applies their mean change."""
    outer_momentum: Fraction = 0.5
    """With replicas, the Nesterov momentum of that update."""

    @property
    def final_lr(self) -> float:
        return self.min_lr or self.min_lr_ratio * self.lr

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.name not in OPTIMIZERS and not CODE_NAME.fullmatch(self.name):
            raise ValueError(
                f"optim.name={self.name} is not allowed: it should be 'adam', 'adamw', 'muon', or "
                "a function of your own as my_pkg:make."
            )
        return self

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"optim.min_lr={self.min_lr} is above optim.lr={self.lr}. Lower it.")
        return self


class EngineConfig(Section):
    """The `engine` keys: sharding, precision and compilation."""

    name: Literal["deepspeed", "fairscale"] = "deepspeed"
    """The library that shards the optimizer and reduces gradients."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 1
    """What the ranks divide among them: nothing (0), the optimizer state (1), the gradients too
    (2), or the weights too (3)."""
    precision: Precision = "auto"
    """The precision of training. `auto` is fp32 on a CPU, bf16 on a GPU that has it, and fp16 on an
    older one."""
    reduce_dtype: Precision = "fp32"
    """The type in which ranks sum their gradients. `auto` follows `precision`, except that
    FairScale always uses fp32."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What stays in host memory: the optimizer (stages 1 to 3), or the weights too (stage 3)."""
    fast_update: bool | Literal["auto"] = "auto"
    """At ZeRO 1 and 2, use txl_dist's faster reduction of gradients and check for overflow. `false`
    uses DeepSpeed's own."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the layers with `torch.compile`. `auto` does so on a GPU with DeepSpeed below stage
    3, unless the run is deterministic."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replay each step from a CUDA graph. `auto` does so on a GPU with DeepSpeed below stage 3,
    unless it offloads."""

    @property
    def can_compile(self) -> bool:
        """Whether the engine has flat parameters, which compiled layers need."""
        return self.name == "deepspeed" and self.zero_stage < 3

    @property
    def can_use_cuda_graphs(self) -> bool:
        return self.can_compile and self.offload == "none" and self.fast_update is not False

    @property
    def can_update_fast(self) -> bool:
        return self.name == "deepspeed" and self.zero_stage in (1, 2) and self.offload == "none"

    def reduces_in(self, precision: str) -> str:
        """What `reduce_dtype` means in a run of this precision."""
        if self.reduce_dtype != "auto":
            return self.reduce_dtype
        return "fp32" if self.name == "fairscale" else precision

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        in_fp32 = self.reduce_dtype in ("fp32", "auto")
        if self.name == "fairscale" and (
            self.zero_stage not in (1, 2) or self.offload != "none" or not in_fp32
        ):
            raise ValueError(
                "engine.name=fairscale needs engine.zero_stage 1 or 2, engine.offload=none and "
                "engine.reduce_dtype=fp32. For anything else use engine.name=deepspeed."
            )
        if self.compile is True and not self.can_compile:
            raise ValueError("engine.compile=true needs DeepSpeed, at engine.zero_stage 0 to 2.")
        if self.cuda_graphs is True and not self.can_use_cuda_graphs:
            raise ValueError(
                "engine.cuda_graphs=true needs DeepSpeed, at engine.zero_stage 0 to 2, with "
                "engine.offload=none and without engine.fast_update=false."
            )
        if self.fast_update is True and not self.can_update_fast:
            raise ValueError(
                "engine.fast_update=true needs DeepSpeed, at engine.zero_stage 1 or 2, and "
                "engine.offload=none."
            )
        if self.fast_update is False and (self.name != "deepspeed" or self.zero_stage == 0):
            raise ValueError(
                "engine.fast_update=false needs DeepSpeed, at engine.zero_stage 1 to 3. Its own "
                "update at stage 0 would write non-finite gradients into the weights."
            )
        lowest_stage = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        if self.zero_stage < lowest_stage:
            raise ValueError(
                f"engine.offload={self.offload} needs engine.zero_stage of at least {lowest_stage}."
            )
        return self


class EvalConfig(Section):
    """The `eval` keys: how text is scored, in validation and afterwards."""

    every: NonNegativeInt = 0
    """Validate once in this many steps, and at the last step. 0 turns validation off."""
    valid_tokens: PositiveInt | None = None
    """How many tokens a validation during training scores, spread over the split. By default it
    scores all, as `txl eval` always does."""
    sample_tokens: NonNegativeInt = 100
    """Length of the sample that TensorBoard shows at each validation; 0 shows none."""
    tgt_len: PositiveInt | None = None
    """Tokens in a segment. By default it is `train.tgt_len`."""
    mem_len: NonNegativeInt | None = None
    """Rows of memory. By default it is `train.mem_len`."""
    cmem_len: NonNegativeInt | None = None
    """Rows of compressed memory. By default it is `compress.cmem_len`."""
    sliding: bool = False
    """Score with a sliding window and no memory: each token gets a forward pass of its own over the
    `tgt_len` tokens before it."""
    clamp_len: PositiveInt | None = None
    """Encode any distance beyond this one as this one. It helps when the memory is much longer than
    in training."""
    same_length: bool = False
    """Every token attends to exactly `mem_len + cmem_len` rows, itself included."""
    within_documents: bool | None = None
    """Attention stops at the start of each document. By default it is `train.within_documents`."""
    zero_memory: bool = False
    """Start from `mem_len` rows of zeros instead of an empty memory, as Hugging Face does."""
    lanes: PositiveInt = 1
    """How many pieces of the text are scored side by side. It changes the speed, and not the
    score."""
    precision: Precision = "auto"
    """The precision of evaluation. `auto` chooses as it does for `engine.precision`."""
    dynamic: bool = False
    """Dynamic evaluation: a copy of the model learns from each segment after scoring it."""
    dynamic_lr: PositiveFloat | None = None
    """The learning rate of dynamic evaluation. By default it is `0.04 / (d_model *
    sqrt(n_layer))`."""
    dynamic_decay: Fraction = 0.001
    """In dynamic evaluation, how far the weights move back to the stored ones after each segment,
    as a share of the distance."""

    @property
    def lengths(self) -> tuple[int, int]:
        """`tgt_len` and `mem_len`, which `Config.resolved_eval` fills in."""
        assert self.tgt_len is not None and self.mem_len is not None
        return self.tgt_len, self.mem_len

    def scoring(self) -> dict[str, Any]:
        """What two validation losses must share to be compared."""
        incidental = {"every", "sample_tokens", "lanes", "precision"}
        return self.model_dump(exclude=incidental, exclude_defaults=True)


class CheckpointConfig(Section):
    """The `checkpoint` keys: when to save, and what to keep."""

    every: NonNegativeInt = 1000
    """Save once in this many steps. 0 turns that off. The last step is always saved."""
    every_minutes: NonNegativeFloat = 30
    """Also save when this many minutes have passed since the last save. 0 turns that off."""
    every_s: NonNegativeFloat | None = None
    """That interval in seconds. If it is set, it replaces `every_minutes`."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints to keep. The one that validated best and the last good one
    are kept as well."""

    @property
    def seconds_between(self) -> float:
        """The time after which a save is due, or 0."""
        return 60 * self.every_minutes if self.every_s is None else self.every_s


class LogConfig(Section):
    """The `log` keys: metrics and profiling."""

    every: PositiveInt = 10
    """Log every so many steps, and at the run's last."""
    trackers: tuple[Literal["wandb", "mlflow"], ...] = ()
    """Also send the logs to `wandb`, to `mlflow` or to both. Each needs the extra of its name."""
    attention: bool = False
    """At each validation, show attention by distance and the share that goes to each memory."""
    layer_norms: bool = False
    """Also log the norm of each layer's weights and of its gradient."""
    profile_at: PositiveInt | None = None
    """From this step, rank 0 records a profiler trace in the run folder."""
    profile_steps: PositiveInt = 3
    """Steps in that trace."""


class Config(Section):
    """All settings of a run, by section. docs/reference/config.md lists the keys.

    Example:
        >>> Config(model={"n_layer": 4}, data={"path": "data/readme"}).train.steps
    """

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    compress: CompressConfig = CompressConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    engine: EngineConfig = EngineConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    def resolved_eval(self) -> EvalConfig:
        """The `eval` section, with training's values where it names none."""
        inherited = {
            key: getattr(self.train, key)
            for key in ("tgt_len", "mem_len", "within_documents")
            if getattr(self.eval, key) is None
        }
        if self.eval.cmem_len is None:
            inherited["cmem_len"] = self.compress.cmem_len
        return self.eval.model_copy(update=inherited)

    def shape(self) -> dict[str, Any]:
        """By dotted name, all that must match between a config and saved weights."""
        shape = {f"model.{key}": value for key, value in self.model.shape().items()}
        fixed = self.compress.model_dump(exclude={"cmem_len"})
        return shape | {"compress": fixed if self.compress.cmem_len else "off"}

    def public(self) -> Self:
        """The config without the credentials of its URLs, as every file and log has it."""
        data = self.data
        path = data.path and public_url(data.path)
        mix = data.mix and {public_url(url): weight for url, weight in data.mix.items()}
        return self.model_copy(update={"data": data.model_copy(update={"path": path, "mix": mix})})

    def own_code(self) -> dict[str, str]:
        """The keys that name a user's code."""
        named = {"model.layer": self.model.layer, "optim.name": self.optim.name}
        return {key: name for key, name in named.items() if name and name not in OPTIMIZERS}

    def wants_compilation(self, on_gpu: bool) -> bool:
        if self.engine.compile != "auto":
            return self.engine.compile
        # The compiler tunes its kernels by timing them, so two starts may round differently.
        return on_gpu and self.engine.can_compile and not self.run.deterministic

    def flat(self) -> dict[str, Any]:
        return {
            f"{section}.{key}": value
            for section, values in self.model_dump(mode="json").items()
            for key, value in values.items()
        }

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if problem := next(conflicts(self), None):
            raise ValueError(problem)
        return self


def conflicts(config: Config) -> Iterator[str]:
    """Sizes past their limits, and settings that are each valid but do not go together."""
    model = config.model
    compress = config.compress
    settings = config.resolved_eval()
    for key, limit in LIMITS.items():
        if (size := attrgetter(key)(config) or 0) > limit:
            yield f"{key}={size} is too large: the limit is {limit:,}."
    if settings.same_length and not (settings.mem_len or settings.cmem_len):
        yield (
            "eval.same_length needs memory, since it lets a token see mem_len tokens. "
            "Set eval.mem_len above 0, or eval.same_length=false."
        )
    if settings.sliding and (settings.mem_len or settings.cmem_len):
        yield "eval.sliding works without memory. Set eval.mem_len and eval.cmem_len to 0."
    if settings.same_length and model.sink_len:
        yield "eval.same_length would hide the attention sinks. Unset it, or model.sink_len."
    if config.optim.only_compressors and not (compress.cmem_len and compress.is_learnt):
        yield "optim.only_compressors needs compress.cmem_len, and the function conv or dilated."
    if settings.sliding and settings.dynamic:
        yield "eval.dynamic learns by segments, so it does not go with eval.sliding."
    if config.run.init_from and config.run.branch_from:
        yield "run.init_from and run.branch_from both say where the run starts. Unset one."
    if settings.cmem_len and not compress.cmem_len:
        yield "eval.cmem_len needs a model with compressed memory (compress.cmem_len above 0)."
    for key, length, compressed in (
        ("train.tgt_len", config.train.tgt_len, compress.cmem_len),
        ("eval.tgt_len", settings.lengths[0], settings.cmem_len),
    ):
        if compressed and length % compress.rate:
            yield f"compress.rate={compress.rate} does not divide {key}={length}. Use a multiple."
    if config.train.tokens and config.train.epochs:
        yield "train.tokens and train.epochs both say how long the run is. Give one."
    if config.train.delay > config.train.sync_every:
        yield "train.sync_delay is above train.sync_every, but exchanges cannot overlap. Lower it."
    engine = config.engine
    without_replicas = {
        "engine.name=fairscale": engine.name != "deepspeed",
        "engine.zero_stage=3": engine.zero_stage == 3,
        "engine.offload": engine.offload != "none",
        "engine.fast_update=false": engine.fast_update is False,
        "optim.update_every": config.optim.update_every > 1,
        "optim.average_after": config.optim.average_after,
        "log.layer_norms": config.log.layer_norms,
    }
    for setting, is_set in without_replicas.items():
        if is_set and config.train.replicas != 1:
            yield f"train.replicas does not go with {setting}. Unset one."
    only_relative = {
        "model.untie_r": model.untie_r,
        "compress.cmem_len": compress.cmem_len and model.positions != "rotary",
        "eval.clamp_len": settings.clamp_len,
    }
    for key, value in only_relative.items():
        if value and model.positions != "relative":
            yield f"{key} needs model.positions=relative, not {model.positions}. Unset it."
