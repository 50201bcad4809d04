"""Sends a run's numbers to Weights & Biases or MLflow. No fault of theirs can hold up training."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from txl_dist.cluster.progress import PROGRESS
from txl_dist.console import log
from txl_dist.errors import one_line

PROJECT = "txl_dist"  # unless the tracker's own variable names another
SECONDS_TO_RETRY = 30.0


class TrackedRun(NamedTuple):
    """What a tracker is told of a run."""

    id: str  # the same at every start
    folder: Path
    config: dict[str, Any]


class Client(Protocol):
    def send(self, step: int, values: Mapping[str, float]) -> None: ...

    def finish(self, state: str) -> None: ...


class WandbClient:
    """It takes its login, entity and mode from Weights & Biases' own settings."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        # Its metadata would hold the command line, and with that any URL's password.
        private = wandb.Settings(x_disable_meta=True, console="off", save_code=False, silent=True)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            id=run.id,
            name=os.environ.get("WANDB_NAME", run.folder.name),
            dir=run.folder,
            resume="allow",
            settings=private,
        )
        self._run.config.update(run.config, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")

    def send(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "FAILED"))


class MlflowClient:
    """It takes its server and login from MLflow's own settings."""

    def __init__(self, run: TrackedRun) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()
        self._entities = entities = mlflow.entities
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.txl_dist_run = '{run.id}'")
        tags = {"txl_dist_run": run.id}
        own = earlier[0] if earlier else client.create_run(experiment, None, tags, run.folder.name)
        self._id = own.info.run_id
        client.update_run(self._id, status="RUNNING")
        # A parameter cannot change there, so a resumed run's changes become tags.
        logged, texts = own.data.params, {key: str(value) for key, value in run.config.items()}
        new = [entities.Param(key, text) for key, text in texts.items() if key not in logged]
        changed = [
            entities.RunTag(k, text) for k, text in texts.items() if logged.get(k, text) != text
        ]
        client.log_batch(self._id, params=new, tags=changed)

    def send(self, step: int, values: Mapping[str, float]) -> None:
        now = round(1000 * time.time())
        names = (re.sub(r"[^\w\-. /]", "_", tag) for tag in values)  # a corpus may have any name
        pairs = zip(names, values.values(), strict=True)
        self._client.log_batch(self._id, [self._entities.Metric(*own, now, step) for own in pairs])

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, state)


Call = Callable[[Client], None]
CLIENTS: dict[str, Callable[[TrackedRun], Client]] = {"wandb": WandbClient, "mlflow": MlflowClient}


class Tracker:
    """One tracker's client, in a thread of its own. What it cannot send, it tries again."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name = name
        self._run = run
        self._client: Client | None = None
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._has_warned = False
        self._has_sent_all = False
        self._is_closing = threading.Event()
        self._calls.put(lambda client: None)  # so that a wrong login shows at once
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def send(self, step: int, values: Mapping[str, float]) -> None:
        self._calls.put(lambda client: client.send(step, values))

    def close(self, state: str, seconds: float) -> None:
        """Ends the tracked run as FINISHED, KILLED or FAILED. It waits for at most `seconds`."""
        self._calls.put(lambda client: client.finish(state))
        self._calls.put(None)
        self._is_closing.set()
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.1)
            PROGRESS.mark()
        if not self._has_sent_all:
            log.warning(f"{self._name} has not got all of the logs. The run folder has them.")

    def _work(self) -> None:
        """A call that fails is made again once a later one has got through."""
        failed: list[Call] = []
        is_whole = True
        while call := self._calls.get():
            is_closing = self._is_closing.is_set()
            if self._succeeds(call):
                for earlier in failed:
                    is_whole &= self._succeeds(earlier)
                failed.clear()
            elif failed and is_closing:
                return
            else:
                failed.append(call)
                self._is_closing.wait(SECONDS_TO_RETRY)
        self._has_sent_all = is_whole and not failed

    def _succeeds(self, call: Call) -> bool:
        try:
            self._client = self._client or CLIENTS[self._name](self._run)
            call(self._client)
        except Exception as error:
            if not self._has_warned:
                log.warning(f"{self._name} failed ({one_line(error)}). Training goes on.")
            self._has_warned = True
            return False
        return True
