"""The hardware that a plan assumes: common GPUs, from NVIDIA's data sheets, or CPUs."""

from typing import NamedTuple

from txl_dist.errors import UserError, did_you_mean
from txl_dist.planning.traffic import Hardware

USEFUL_SHARE = 0.4  # of the peak rate, for a large model; assumed
LINK_SHARE = 0.8  # of a link's rate in one direction, that a collective gets; assumed
DEFAULT = Hardware(400, 360, 80 * 2**30, network=3200)  # about a DGX H100


class Card(NamedTuple):
    peak_tflops: float  # dense, in 16 bits
    memory_gib: float
    link: float  # GB/s in one direction within a node: NVLink, or else PCIe


CARDS = {
    "v100": Card(125, 32, 150),
    "a100-40": Card(312, 40, 300),
    "a100": Card(312, 80, 300),
    "l40s": Card(362, 44, 32),
    "h100-pcie": Card(756, 80, 64),
    "h100": Card(989, 80, 450),
    "h200": Card(989, 140, 450),
}


def cpu_hardware(capacity: float) -> Hardware:
    """Round figures for a rank of two cores, on nodes that Ethernet joins."""
    return Hardware(0.06, 1, capacity, network=10)


def hardware_of(name: str | None) -> Hardware:
    if name is None:
        return DEFAULT
    if (card := CARDS.get(name.strip().lower())) is None:
        raise UserError(f"There is no GPU '{name}'. {did_you_mean(name.lower(), CARDS)}")
    tflops, bandwidth = USEFUL_SHARE * card.peak_tflops, LINK_SHARE * card.link
    return Hardware(tflops, bandwidth, card.memory_gib * 2**30, DEFAULT.network)
