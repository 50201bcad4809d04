"""Where a start picks a run up: at its newest checkpoint, or where `run.resume_from` says.

A requeued job runs the same command again, so a rewind or a skip must happen only once. Later
checkpoints therefore record the request, and a request that is on record is not carried out.
"""

from dataclasses import dataclass, replace
from typing import Any

from txl_dist import files
from txl_dist.checkpoint.format import MODEL, WEIGHTS, SavedModel
from txl_dist.checkpoint.run_dir import RunDir
from txl_dist.checkpoint.store import CheckpointStore, open_verified
from txl_dist.cluster.group import Group
from txl_dist.config import Config
from txl_dist.config.record import RunRecord, step_of
from txl_dist.console import log
from txl_dist.data.corpus import Corpus
from txl_dist.errors import UserError


@dataclass(frozen=True)
class Resume:
    """The point from which this start trains."""

    saved: SavedModel | None  # None in a new run
    rewinds: bool = False
    skips: int = 0  # steps of text that this start passes over
    request: dict[str, Any] | None = None  # the latest rewind or skip, from any start
    branches: bool = False  # `saved` is another run's
    is_branch_point: bool = False  # `saved` is another run's, or this run's copy of that

    @property
    def step(self) -> int:
        return self.saved.training["step"] if self.saved else 0

    @property
    def text_skipped(self) -> int:
        """The steps by which the loader runs ahead of the trainer."""
        return (self.saved.training["text_skipped"] if self.saved else 0) + self.skips

    def loader_state(self, corpus: Corpus) -> dict[str, Any] | None:
        """What the loader gets of the checkpoint, with the step as the loader counts it."""
        if self.saved is None:
            return None
        state = self.saved.training | {"step": self.step + self.text_skipped - self.skips}
        if self.saved.corpus_fingerprint != corpus.fingerprint:  # a branch that reads other text
            return {key: value for key, value in state.items() if not key.startswith("first_lane")}
        return state


def find_resume(config: Config, group: Group) -> Resume:
    """Call it on all ranks. It changes nothing in the run folder."""
    run = config.run
    store = CheckpointStore(files.user_path(run.dir))
    latest = store.latest_valid(group)
    if run.branch_from and not latest:
        origin = files.user_path(run.branch_from)
        if not group.run_on_rank0(lambda: MODEL.holds(origin) and SavedModel.at(origin).training):
            raise UserError(
                f"run.branch_from={run.branch_from} is not a checkpoint. Name one, such as "
                "RUN/checkpoints/step-00001000. For its weights alone, use run.init_from."
            )
        if run.resume_from or run.skip_steps:
            raise UserError("A new branch takes neither run.resume_from nor run.skip_steps.")
        saved = open_verified(origin, group, model_only=False)
        return Resume(saved, request=saved.training["rewind"], branches=True, is_branch_point=True)
    if not (run.branch_from and latest):
        return _within_the_run(config, store, latest, group)
    if not _has_branched_from(latest, run.branch_from):
        _check_is_copy(latest, run.branch_from, run.dir)
    resume = _within_the_run(config, store, latest, group)
    is_own = _has_branched_from(resume.saved or latest, run.branch_from)
    return replace(resume, is_branch_point=not is_own)


def _within_the_run(
    config: Config, store: CheckpointStore, latest: SavedModel | None, group: Group
) -> Resume:
    run = config.run
    done = latest.training["rewind"] if latest else None
    # To go back to the same step with another remedy is a new request.
    remedies = [run.seed, config.engine.precision, config.model.dropout, config.model.dropatt]
    exchange = {"replicas", "sync_every", "sync_delay"}
    update = config.train.model_dump(include=exchange, exclude_defaults=True)
    update |= config.optim.model_dump(exclude_defaults=True)
    settings = files.json_digest([*remedies, update])
    request = {"resume_from": run.resume_from, "skip_steps": run.skip_steps, "settings": settings}
    if run.resume_from is None:
        if not run.skip_steps:
            return Resume(latest, request=done)
        if not done or done["skip_steps"] != run.skip_steps:
            return Resume(latest, False, run.skip_steps, request)
    if run.resume_from is None or request == done:
        log.info("run.resume_from and run.skip_steps were already applied, so the run goes on.")
        return Resume(latest, request=done)
    step = run.resume_from
    folder = group.run_on_rank0(lambda: store.find(step))
    return Resume(open_verified(folder, group, model_only=False), True, run.skip_steps, request)


def _has_branched_from(saved: SavedModel, named: str) -> bool:
    """Whether a branch from there saved it. The branch's copy of where it began does not count."""
    began = saved.config.run.branch_from
    return bool(began and files.user_path(began).resolve() == files.user_path(named).resolve())


def _check_is_copy(latest: SavedModel, named: str, run_dir: str) -> None:
    """Refuses a run of another origin."""
    origin = files.user_path(named)

    def state(saved: SavedModel) -> tuple[object, dict[str, Any]]:
        # With replicas, the stored weights are the same from one exchange to the next.
        weights = {k: v for k, v in saved.manifest["files"].items() if k.startswith(WEIGHTS)}
        return saved.training and saved.training["step"], weights

    if not (MODEL.holds(origin) and state(SavedModel.at(origin)) == state(latest)):
        raise UserError(
            f"{run_dir} holds a run that did not branch from {named}. Choose another run.dir."
        )
    if origin.resolve().parent == latest.folder.resolve().parent:
        raise UserError(f"A branch needs a folder of its own, and {run_dir} holds {named}.")


def set_aside_later_work(run_dir: RunDir, resume: Resume) -> None:
    """Keeps what this start would overwrite, unless that is only a killed start's last steps."""
    later = [path for path in run_dir.store.newest_first() if step_of(path) > resume.step]
    later = later if resume.rewinds else []  # otherwise they are damaged
    logged = run_dir.last_logged_step()
    last_saved = RunRecord.read(run_dir.path).last_saved
    was_killed = last_saved is not None and last_saved <= resume.step and not resume.rewinds
    if not later and (logged <= resume.step or was_killed):
        return
    aside = run_dir.set_aside(resume.step, later)
    if resume.rewinds:
        log.info(f"What came after step {resume.step:,} is now in {aside}")
    else:
        log.warning(
            f"The logs reach step {logged:,}, but no usable checkpoint is past step "
            f"{resume.step:,}. Training goes on from there, and the old logs are in {aside}"
        )
