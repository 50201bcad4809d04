"""One start of a run, from claiming its folder to the closing words."""

import os
import shlex
from contextlib import ExitStack
from typing import Any

import torch

from txl_dist import console
from txl_dist.cluster.group import Group
from txl_dist.cluster.stop import PASSED_ON, STOP
from txl_dist.config import Config
from txl_dist.errors import EXIT_STOPPED, TxlError, UserError, one_line
from txl_dist.train.claim import claim, is_claimed_by
from txl_dist.train.plan import plan_run, run_folder
from txl_dist.train.trainer import Trainer


def train(config: Config, group: Group, deepspeed_extras: dict[str, Any] | None = None) -> int:
    """Starts or resumes the run, and returns the exit status."""
    if config.run.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    folder = run_folder(config)
    with ExitStack() as held:
        holder = group.on_leader(lambda: held.enter_context(claim(folder)))
        with group.together():
            if not is_claimed_by(folder, holder):
                raise UserError(
                    f"Rank {group.rank} does not see rank 0's {folder}. "
                    "Put run.dir on a file system that all nodes share."
                )
        plan = plan_run(config, group, deepspeed_extras or {})
        console.say(plan.describe(group.size))
        if plan.resumed:
            console.say(f"Resuming from step {plan.first_step:,} ({plan.resumed.folder})")
        trainer = Trainer(plan, group)
        if _run(trainer):
            _summarise(trainer)
            return 0
    reason = next(why for why in group.gather(STOP.reason) if why not in (None, PASSED_ON))
    console.say(f"Stopped at step {trainer.state.step:,} on {reason}. The same command resumes.")
    return EXIT_STOPPED


def _run(trainer: Trainer) -> bool:
    try:
        return trainer.run()
    except TxlError:
        raise
    except Exception as error:
        # A signal to the whole job also kills a compiler at work, which fails the first step.
        if STOP.reason is None or trainer.state.step > trainer.plan.first_step + 1:
            raise
        console.say(
            f"Stopped in the first step on {STOP.reason} ({one_line(error)}). "
            "The same command resumes.",
            even_if_muted=True,
        )
        raise SystemExit(EXIT_STOPPED) from None


def _summarise(trainer: Trainer) -> None:
    state, plan = trainer.state, trainer.plan
    if skipped := state.engine.counters.skipped_in_a_row:
        console.warn(f"The last {skipped:,} update(s) had non-finite gradients, and were skipped.")
    console.result(f"Trained {state.step:,} of {plan.config.train.steps:,} steps, in {plan.folder}")
    if state.valid_loss is not None:
        console.result(f"Validation: {trainer.report.phrase(state.valid_loss)}{plan.corpus.caveat}")
    console.result(f"To see the curves: tensorboard --logdir {shlex.quote(str(plan.folder))}")
