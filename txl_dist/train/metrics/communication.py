"""Tells the user, once, when a run spends most of its time waiting for the network."""

import math

from txl_dist.cluster.group import Group
from txl_dist.cluster.peers import Peers
from txl_dist.config import Config
from txl_dist.console import log
from txl_dist.planning.memory import Placement
from txl_dist.planning.report import communication_fix
from txl_dist.planning.traffic import Hardware, between_replicas, within_a_replica
from txl_dist.train.engines.base import Engine

PROBE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}


class CommunicationAdvice:
    """Judges the measured step by the measured bandwidth. Create it on all ranks.

    Timing the waits themselves would make the host wait for the device.
    """

    def __init__(self, config: Config, engine: Engine, group: Group) -> None:
        def slowest(peers: Peers) -> float:
            elements = PROBE_ELEMENTS[group.device.type]
            own = peers.bandwidth(group.device, elements, tries=1) if peers.size > 1 else math.inf
            return min(group.gather(own))

        self._config = config
        self._passes = engine.setup.micro_batches
        on_gpu = group.device.type == "cuda"
        nodes = len(group.ranks_by_node)
        self._place = Placement(group.world_size, engine.setup.precision, on_gpu, nodes)
        within = slowest(engine.peers)
        overall = slowest(Peers.in_replica(1)) if engine.setup.replicas > 1 else within
        self._hardware = Hardware(math.inf, within, network=8 * overall)
        self._has_spoken = group.world_size == 1

    def observe(self, step_s: float) -> None:
        if self._has_spoken:
            return
        # If the computation took half of the step, would the network add more than the other half?
        config, place, hardware = self._config, self._place, self._hardware
        half = step_s / 2
        steps = config.optim.update_every
        exposed = within_a_replica(
            config, place, steps * self._passes, steps * half, hardware
        ).exposed
        exposed = exposed / steps + between_replicas(config, place, half, hardware).exposed
        if exposed > half:
            self._has_spoken = True
            log.warning(
                f"Most of each {1000 * step_s:,.0f} ms step is spent communicating, at a measured "
                f"{hardware.network:.3g} Gbit/s. {communication_fix(config, place)}"
            )
