"""A running mean of the weights over the last part of a run."""

from collections.abc import Mapping

from torch import Tensor


class WeightAverage:
    """The mean of the weights so far. Every rank holds it whole in host memory."""

    def __init__(self, weights: Mapping[str, Tensor] | None = None, count: int = 0) -> None:
        self.weights = dict(weights or {})
        self.count = count

    def add(self, weights: Mapping[str, Tensor]) -> None:
        self.count += 1
        for name, weight in weights.items():
            weight = weight.to("cpu", copy=True)
            self.weights[name] = self.weights.get(name, weight).lerp(weight, 1 / self.count)
