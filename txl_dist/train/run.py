"""One start of a run: lock its folder, set it up, train."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from txl_dist import files
from txl_dist.cluster.group import Group, join
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.cluster.stop import PASSED_ON, STOP
from txl_dist.config import Config
from txl_dist.config.record import RunRecord
from txl_dist.config.resume import Request, request_run
from txl_dist.console import log
from txl_dist.errors import EXIT_STOPPED, TxlError, UserError, one_line
from txl_dist.train.checkpointing.resume import set_aside_later_work
from txl_dist.train.run_dir import RunDir
from txl_dist.train.run_lock import is_locked_by
from txl_dist.train.setup import Components, RunSetup, set_up_run
from txl_dist.train.trainer import Trainer


class TrainResult(NamedTuple):
    """How a start of a run ended."""

    folder: Path
    step: int
    finished: bool  # false if a signal stopped it; the same call resumes
    valid_loss: float | None  # if the last step was validated


def train_from_python(
    source: str | Path | Config | None,
    overrides: Sequence[str],
    deepspeed_config: dict[str, Any] | None,
    **components: Any,
) -> TrainResult:
    if dist.is_initialized():
        raise UserError(
            "train() starts torch.distributed itself. Destroy your process group first."
        )
    if isinstance(source, str) and "=" in source and not Path(source).exists():
        overrides = [source, *overrides]
        source = None
    request = request_run(source, overrides, deepspeed_config, components["trust_code"])
    if get_rank_info().launcher != "alone":
        STOP.watch_launcher()
    with STOP.listening(), join(get_rank_info(), request.config.run.timeout_s) as group:
        components["deepspeed_extras"] = request.deepspeed_config
        return run(request, group, Components(**components))[0]


def run(request: Request, group: Group, components: Components) -> tuple[TrainResult, Trainer]:
    """Starts or resumes the run."""
    config = request.config
    folder = files.user_path(config.run.dir)
    run_dir = RunDir(folder)
    with ExitStack() as stack:
        if config.run.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        stack.enter_context(PROGRESS.watched(config.run.timeout_s))
        owner = group.run_on_rank0(lambda: stack.enter_context(run_dir.claimed()))
        with group.sync_errors():
            if not is_locked_by(folder, owner):
                raise UserError(
                    f"Rank {group.rank} does not see rank 0's {folder}. "
                    "Put run.dir on a file system that all nodes share."
                )
        setup = set_up_run(config, group, components)
        if request.kept:
            log.info(f"The run keeps its own {', '.join(request.kept)}.")
        state = setup.create_state(group)  # it can still refuse settings, which must not be stored
        group.run_on_rank0(lambda: _prepare_folder(run_dir, request, setup))
        trainer = Trainer(setup, state, group, run_dir)
        finished = _train(trainer)
    if not finished:
        reason = next(why for why in group.gather(STOP.reason) if why not in (None, PASSED_ON))
        log.info(f"Stopped at step {state.step:,} on {reason}. The same command resumes.")
    elif skipped := state.engine.counters.skipped_in_a_row:
        log.warning(f"The last {skipped:,} update(s) had non-finite gradients, and were skipped.")
    valid_loss = (
        None if state.valid_loss is None or math.isnan(state.valid_loss) else state.valid_loss
    )
    return TrainResult(folder, state.step, finished, valid_loss), trainer


def _prepare_folder(run_dir: RunDir, request: Request, setup: RunSetup) -> None:
    resume = setup.resume
    set_aside_later_work(run_dir, resume)
    record = RunRecord.read(run_dir.path)
    record.last_saved = resume.step
    will_train = setup.last_step > setup.first_step
    record.origin = request.origin if will_train else record.origin
    run_dir.write_record(record)  # first, since it marks the folder as a run's
    if will_train:
        run_dir.write_settings(setup.config, request.deepspeed_config)
    if resume.branches and resume.saved:  # so that it no longer needs the other run
        run_dir.copy_checkpoint(resume.saved)


def _train(trainer: Trainer) -> bool:
    try:
        return trainer.run()
    except TxlError:
        raise
    except Exception as error:
        if trainer.group.world_size == 1:  # with more, the others may be waiting in a collective
            trainer.checkpointer.finish()
        # A signal to the whole job also kills a compiler at work, which fails the first step.
        if STOP.reason is None or trainer.state.step > trainer.setup.first_step + 1:
            raise
        log.error(
            f"Stopped in the first step on {STOP.reason} ({one_line(error)}). "
            "The same command resumes."
        )
        raise SystemExit(EXIT_STOPPED) from None
