"""A run's two logs, `metrics.jsonl` and TensorBoard. Both show each step once, across restarts."""

import json
import math
import os
import struct
import textwrap
import time
from collections import defaultdict
from contextlib import suppress
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from txl_dist.checkpoint.run_dir import METRICS, TENSORBOARD, RunDir
from txl_dist.console import log


class LogWriter:
    """Writes both logs, straight to the files: `SummaryWriter`'s thread would hide a full disk."""

    def __init__(self, run_dir: RunDir, resumed_step: int) -> None:
        """Removes what an earlier start logged after `resumed_step`."""
        self._run_dir = run_dir
        self._unwritten: dict[str, bytearray] = defaultdict(bytearray)
        self._is_failing = False
        with run_dir.open(METRICS, "a+b") as file:
            self.at_resumed_step = _rewind_metrics(file, resumed_step)
        earlier = sorted((run_dir.path / TENSORBOARD).glob("events.out.tfevents.*"))
        for path in earlier:
            with run_dir.open(f"{TENSORBOARD}/{path.name}", "r+b") as file:
                _rewind_events(file, resumed_step)
        self._events = f"{TENSORBOARD}/events.out.tfevents.{int(time.time())}.{len(earlier):05d}"
        self._add_event(Event(file_version="brain.Event:2"))
        # A TensorBoard that is open has read the removed steps already. This makes it drop them.
        # It ignores a run's first such event, which an earlier release did not write.
        start = Event(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._add_event(start)
        self._add_event(start)

    def scalars(
        self, step: int, values: dict[str, float], repeated: dict[str, float] | None = None
    ) -> None:
        """`repeated` are values of this step's earlier row, which a row must also have itself."""
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._add_event(Event(step=step, summary=Summary(value=points)))
        # JSON has no NaN or infinity.
        row = values | (repeated or {})
        finite = {tag: value if math.isfinite(value) else None for tag, value in row.items()}
        self.write(json.dumps({"step": step, **finite}).encode() + b"\n", METRICS)

    def text(self, step: int, tag: str, text: str) -> None:
        # Indented, so that TensorBoard shows it as it is and not as Markdown.
        verbatim = textwrap.indent(text, "    ", lambda line: True)
        self._add_event(Event(step=step, summary=summary.text(tag, verbatim)))

    def image(self, step: int, tag: str, png: bytes) -> None:
        width, height = struct.unpack_from(">II", png, 16)
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        self._add_event(
            Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))
        )

    def sound(self, step: int, tag: str, samples: np.ndarray, sample_rate: int) -> None:
        self._add_event(Event(step=step, summary=summary.audio(tag, samples, sample_rate)))

    def hyperparameters(self, step: int, values: dict[str, Any]) -> None:
        """For the HParams tab, which finds the metrics by itself."""
        simple = {
            k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in values.items()
        }
        _, session_start, _ = summary.hparams(simple, {})
        self._add_event(Event(step=step, summary=session_start))

    def sync(self) -> None:
        """Call before a checkpoint is committed, so that the logs are never behind it."""
        for name in (METRICS, self._events):
            with self._run_dir.open(name, "ab") as file:
                os.fsync(file.fileno())

    def write(self, data: bytes, name: str | None = None) -> None:
        self._unwritten[name or self._events] += data
        self.flush()

    def flush(self) -> None:
        """What cannot be written is kept for the next call, with one warning."""
        try:
            for name, data in self._unwritten.items():
                while data:
                    with self._run_dir.open(name, "ab", buffering=0) as file:
                        del data[: file.write(data)]
        except OSError as error:
            if not self._is_failing:
                log.warning(
                    f"Could not write {self._run_dir.path / name}: {error.strerror}. Training goes "
                    "on, and the logs catch up once that is fixed."
                )
            self._is_failing = True
        else:
            self._is_failing = False

    def _add_event(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self).write(event.SerializeToString())


def _rewind_metrics(file: IO[bytes], step: int) -> dict[str, float]:
    """Truncates the file after `step`, or at an unfinished line. Returns that step's values."""
    values: dict[str, float] = {}
    end = 0
    file.seek(0)
    for line in file:
        if not line.endswith(b"\n"):
            break
        with suppress(ValueError, KeyError, TypeError):  # a line that is not ours stays
            record = json.loads(line)
            if record["step"] > step:
                break
            if record["step"] == step:
                values |= record
        end += len(line)
    file.truncate(end)
    return values


def _rewind_events(file: IO[bytes], step: int) -> None:
    """The same for an event file, whose records are: length, checksum, event, checksum."""
    data = file.read()
    end = 0
    while end + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, end)
        try:
            event = Event.FromString(data[end + 12 : end + 12 + length])
        except DecodeError:
            break
        if length == 0 or end + length + 16 > len(data) or event.step > step:
            break
        end += length + 16
    file.truncate(end)
