"""One start of a run: claim its folder, resolve the config, place the run, build it, and train."""

import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from txl_dist import files
from txl_dist.checkpoint.resume import set_aside_later_work
from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.checkpoint.run_lock import is_locked_by
from txl_dist.cluster.group import Group, join
from txl_dist.cluster.progress import PROGRESS
from txl_dist.cluster.rank_info import get_rank_info
from txl_dist.cluster.stop import PASSED_ON, STOP
from txl_dist.config import Config
from txl_dist.config.record import RunRecord
from txl_dist.config.resume import Request, request_run
from txl_dist.config.schedule import StepRange
from txl_dist.console import log
from txl_dist.errors import EXIT_STOPPED, TxlError, UserError, one_line
from txl_dist.train.build import build_state, build_trainer
from txl_dist.train.place import place_run
from txl_dist.train.provenance import describe_start
from txl_dist.train.resolve import Components, ResolvedRun, resolve_run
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
    named = [str(source)] if isinstance(source, str | Path) else []
    request = request._replace(command=("txl_dist.train", *named, *overrides))
    if get_rank_info().launcher != "alone":
        STOP.watch_launcher()
    with STOP.listening(), join(get_rank_info(), request.config.run.timeout_s) as group:
        components["deepspeed_extras"] = request.deepspeed_config
        return run(request, group, Components(**components))[0]


def dry_run(config: Config, group: Group, components: Components) -> Config:
    """Makes the checks and choices of a start, and returns its config. It writes nothing."""
    resolved = resolve_run(config, components, group)
    place_run(resolved, group)
    return resolved.config


def run(request: Request, group: Group, components: Components) -> tuple[TrainResult, str]:
    """Starts or resumes the run. Returns how it ended, also as sentences."""
    with _claimed(request.config, group) as run_dir:
        resolved = resolve_run(request.config, components, group)
        placed = place_run(resolved, group)
        state = build_state(resolved, placed, group)
        # Only now, since settings that were refused above must not be stored.
        start = describe_start(request.command, resolved.resume.step, group)
        group.run_on_rank0(lambda: _prepare_folder(run_dir, request, resolved, start))
        trainer = build_trainer(resolved, placed, state, run_dir)
        finished = _train(trainer)

    if not finished:
        reason = next(why for why in group.gather(STOP.reason) if why not in (None, PASSED_ON))
        log.info(f"Stopped at step {state.step:,} on {reason}. The same command resumes.")
    elif skipped := state.counters().skipped_in_a_row:
        log.warning(f"The last {skipped:,} update(s) had non-finite gradients, and were skipped.")
    loss = None if state.valid_loss is None or math.isnan(state.valid_loss) else state.valid_loss
    summary = _progress_made(state.step, resolved.steps, run_dir.path)
    if loss is not None:
        summary += f"\nValidation: {trainer.logger.describe_validation()}{resolved.corpus.caveat}"
    return TrainResult(run_dir.path, state.step, finished, loss), summary


@contextmanager
def _claimed(config: Config, group: Group) -> Iterator[RunDir]:
    """A block in which rank 0 holds the run folder, and a rank that gets stuck ends the job."""
    run_dir = RunDir(files.user_path(config.run.dir))
    with ExitStack() as stack:
        if config.run.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        stack.enter_context(PROGRESS.watched(config.run.timeout_s))
        owner = group.run_on_rank0(lambda: stack.enter_context(run_dir.claimed()))
        with group.sync_errors():
            if not is_locked_by(run_dir.path, owner):
                raise UserError(
                    f"Rank {group.rank} does not see rank 0's {run_dir.path}. "
                    "Put run.dir on a file system that all nodes share."
                )
        yield run_dir


def _progress_made(step: int, steps: StepRange, folder: Path) -> str:
    done = f"{step:,} of {steps.total:,} steps"
    if step > steps.first:
        return f"Trained {done}, in {folder}"
    key = "train.steps" if step == steps.total else "train.stop_at"
    return f"Trained nothing: {folder} already has {done}. To go on, raise {key}."


def _prepare_folder(
    run_dir: RunDir, request: Request, resolved: ResolvedRun, start: dict[str, Any]
) -> None:
    if request.kept:
        log.info(
            f"The command does not set these, so they stay as before: {', '.join(request.kept)}."
        )
    resume = resolved.resume
    set_aside_later_work(run_dir, resume)
    record = RunRecord.read(run_dir.path)
    record.last_saved = resume.step
    will_train = resolved.steps.last > resolved.steps.first
    record.origin = request.origin if will_train else record.origin
    if resolved.config.log.trackers and record.tracked_as and not resume.rewinds:
        record.tracked_up_to = max(record.tracked_up_to, run_dir.last_logged_step())
    elif resolved.config.log.trackers:  # a tracker cannot take back steps, so a rewind starts anew
        record.tracked_as, record.tracked_up_to = secrets.token_hex(8), 0
    run_dir.write_record(record)  # first, since it marks the folder as a run's
    if will_train:
        run_dir.write_settings(resolved.config, request.deepspeed_config)
        run_dir.add_start(start)
    if resume.branches and resume.saved:  # so that it no longer needs the other run
        run_dir.copy_checkpoint(resume.saved)


def _train(trainer: Trainer) -> bool:
    ending = "FAILED"
    try:
        finished = trainer.run()
        ending = "FINISHED" if trainer.state.step == trainer.steps.total else "KILLED"
        return finished
    except TxlError:
        raise
    except Exception as error:
        # A signal to the whole job also kills a compiler at work, which fails the first step.
        if STOP.reason is None or trainer.state.step > trainer.steps.first + 1:
            raise
        log.error(
            f"Stopped in the first step on {STOP.reason} ({one_line(error)}). "
            "The same command resumes."
        )
        raise SystemExit(EXIT_STOPPED) from None
    finally:
        trainer.logger.close_trackers(ending)
