"""The third step of set-up: the model, the engine and the trainer's other parts."""

from typing import Any

import torch

from txl_dist.checkpoint import compatibility
from txl_dist.checkpoint.checkpointer import Checkpointer
from txl_dist.checkpoint.format import WEIGHTS
from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.cluster.background import in_background, wait_for_read
from txl_dist.cluster.group import Group
from txl_dist.console import log
from txl_dist.data.frequency import frequency_ranks
from txl_dist.data.mixture import parts_of
from txl_dist.model import TransformerXL
from txl_dist.train.coordinator import Coordinator
from txl_dist.train.divergence import LossHistory, LossMonitor
from txl_dist.train.engines import create_engine
from txl_dist.train.loader import Prefetcher
from txl_dist.train.metrics.logger import MetricsLogger
from txl_dist.train.metrics.profiler import StepProfiler
from txl_dist.train.place import PlacedRun
from txl_dist.train.replicas import Replicas
from txl_dist.train.resolve import ResolvedRun
from txl_dist.train.state import TrainState
from txl_dist.train.step import TrainStep
from txl_dist.train.task import Task
from txl_dist.train.trainer import Trainer
from txl_dist.train.validation import Validator


def build_state(run: ResolvedRun, placed: PlacedRun, group: Group) -> TrainState:
    """A new run's state, or the one in its checkpoint. It writes nothing to the run folder."""
    config, resumed = run.config, run.resume.saved
    torch.manual_seed(config.run.seed)
    weights = compatibility.starting_weights(run.initial, config) if run.initial else None
    if resumed:
        replicas = placed.engine.replicas
        weights = resumed.weights_to_resume(group.rank * replicas // group.world_size, replicas)
    ranks = _token_ranks(run, group)
    shape = config.model.using(placed.attention)
    model = TransformerXL(shape, config.compress, weights=weights, token_ranks=ranks)
    engine = create_engine(model, placed.engine, run.components.optimizer)
    if weights:  # ZeRO took its fp32 masters from weights already rounded to 16 bits
        engine.load_state(WEIGHTS, weights)

    task = (run.components.task or Task)(config)
    opening = run.corpus.tokenizer.opening_ids.tolist()
    state = TrainState(
        config,
        group,
        engine,
        TrainStep(engine, task, config, group, placed.micro_batches, opening),
        placed.loader,
        LossMonitor(config.train, config.log.every, len(run.corpus.tokenizer)),
        facts={
            "attention": placed.attention,
            "components": run.components.names(),
            "rewind": run.resume.request,
            "corpus_fingerprint": run.corpus.fingerprint,
            "world_size": group.world_size,
        },
        replicas=Replicas(engine, config.train, config.optim)
        if engine.setup.replicas > 1
        else None,
        text_skipped=run.resume.text_skipped,
    )
    if resumed:
        has_other_text = resumed.corpus_fingerprint != run.corpus.fingerprint  # in a branch
        with group.sync_errors():
            state.load(resumed, with_memory=not (run.resume.skips or has_other_text))
        if state.replicas:
            state.replicas.send_again()
        if has_other_text:  # a harder text is no divergence
            state.monitor.history = LossHistory()
    return state


def build_trainer(
    run: ResolvedRun, placed: PlacedRun, state: TrainState, run_dir: RunDir
) -> Trainer:
    """Opens the logs and the checkpoints in `run_dir`, which rank 0 has claimed."""
    config, steps, group = run.config, run.steps, state.group
    logger = MetricsLogger(config, run.corpus, group, steps, state, run_dir)
    state.valid_loss = logger.already_logged.get("valid/loss")
    checkpointer = Checkpointer(config, run.corpus, run_dir, steps.first, logger, group)
    if steps.last > steps.first and checkpointer.record.diverged:
        checkpointer.record_divergence(None)
    batches = Prefetcher(
        state.loader, state.text_skipped, steps, logger.meter.waiting_for_data, group
    )
    coordinator = Coordinator(
        config.checkpoint, steps, batches, state.train_step, checkpointer, run_dir, group
    )
    validator = Validator(config, run.corpus, steps, placed.eval_attention, logger, group)
    profiler = StepProfiler(config.log, steps.first, group.is_rank0, run_dir)
    return Trainer(state, steps, coordinator, checkpointer, validator, logger, profiler, group)


def _token_ranks(run: ResolvedRun, group: Group) -> torch.Tensor | None:
    if source := run.resume.saved or run.initial:
        return source.token_ranks()
    cutoffs = run.config.model.cutoffs
    parts = parts_of(run.corpus, run.config.train.batch_size)

    def count() -> Any:
        counting = in_background(lambda: frequency_ranks(parts, cutoffs))
        return wait_for_read(counting, "the text that orders the vocabulary")

    if not cutoffs or (ranks := group.run_on_rank0(count)) is None:
        return None
    log.info("The ids are not in order of frequency, so model.cutoffs go by their frequency.")
    return torch.from_numpy(ranks)
