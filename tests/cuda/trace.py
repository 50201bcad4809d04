"""Reads what the simulated device has recorded of a process."""

from typing import NamedTuple

LAUNCHES = ("kernel", "product", "copy", "memset", "collective", "send", "receive", "replay")


class Event(NamedTuple):
    kind: str
    name: str
    details: dict


class Trace(list):
    """A rank's calls to CUDA, in order."""

    @classmethod
    def read(cls, path):
        trace = cls()
        for line in path.read_text().splitlines() if path.exists() else ():
            kind, name, *pairs = line.split("\t")
            details = {key: int(value) for key, value in (pair.split("=") for pair in pairs)}
            trace.append(Event(kind, name, details))
        return trace

    def of(self, *kinds):
        return Trace(event for event in self if event.kind in kinds)

    def names(self, *kinds):
        return [event.name for event in self.of(*kinds)]

    def launches(self):
        return self.of(*LAUNCHES)

    def step(self, number):
        """From the start of a step to that of whatever the trainer does next."""
        start = self.index(Event("mark", f"step {number}", {})) + 1
        end = next((i for i in range(start, len(self)) if self[i].kind == "mark"), len(self))
        return Trace(self[start:end])

    def graph(self):
        """The launches of the first graph that was captured."""
        begin = self.index(Event("capture", "begin", {}))
        return Trace(self[begin : self.index(Event("capture", "end", {}), begin)]).launches()

    def stalls(self):
        """Where the host waits for all earlier work. A wait for one older event is no stall."""
        return [
            event
            for event in self
            if (event.kind == "sync" and event.name != "event")
            or (event.kind == "copy" and event.details.get("pinned") == 0)
        ]

    def peak_bytes(self):
        """The most that torch's allocator has held, cached blocks included."""
        return max(event.details["total"] for event in self.of("allocate"))
