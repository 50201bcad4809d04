"""The on-disk format of checkpoints and exported models. docs/reference/formats.md describes it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from txl_dist import files
from txl_dist.cluster.progress import PROGRESS
from txl_dist.config import Config, build_config, plugins, to_yaml
from txl_dist.config.load import read_keys
from txl_dist.console import log
from txl_dist.data.tokenizers import VOCAB_FILE, Tokenizer, load_tokenizer
from txl_dist.errors import DamagedError, RunError
from txl_dist.model import Memory
from txl_dist.model.sinks import Sinks

CONFIG_FILE = "config.yaml"
UNRECORDED = "unrecorded"  # the corpus fingerprint of an export before version 3
# Kinds of tensors. The optimizer adds its own, such as "exp_avg".
WEIGHTS = "weights"
AVERAGE = "average"
MEMORY = "memory"
ORDER = "order"  # of the vocabulary by frequency
OPTIMIZER = "optimizer"  # the state of an update that is not elementwise
# With replicas, `WEIGHTS` are the synchronised ones. `kind_in_replica` names a replica's own kinds.
OUTER = "outer_momentum"
LOCAL = "replica_weights"
CHANGE = "replica_change"  # what a replica has sent in an exchange that is under way
FILE_BYTES = 1 << 28  # about the size of a file


def migrate(manifest: dict[str, Any], folder: Path) -> None:
    """Adds the keys that a manifest lacks, because it is older or had no use for them."""
    manifest.setdefault("code", {})
    manifest.setdefault("corpus_fingerprint", UNRECORDED if manifest["version"] < 3 else None)
    if training := manifest["training"]:
        absent: dict[str, Any] = {
            "world_size": None,
            "tail_rows": None,
            "rewind": None,
            "text_skipped": 0,
            "replicas": None,
        }
        absent |= {"components": {}, "loss_history": {}}
        manifest["training"] = training = absent | training
        if training.get("valid_settings") is None:  # version 1 has them only in its config
            training["valid_settings"] = (
                SavedModel(folder, manifest).config.resolved_eval().scoring()
            )


MODEL = files.Format("txl_dist model", version=3, migrate=migrate)


def kind_in_replica(kind: str, replica: int) -> str:
    return f"{kind}.{replica}"


def save_readable(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes a safetensors file with its folder's permissions, and not as a private file."""
    save_file(tensors, path, metadata)
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_tensors(
    folder: Path, kind: str, tensors: Iterable[tuple[str, Tensor]], rank: int = 0
) -> dict[str, files.FileDigest]:
    """Writes tensors that share no memory as `KIND-RANK-PART.safetensors`."""
    digests = {}
    for number, part in enumerate(in_parts(tensors)):
        path = folder / f"{kind}-{rank:05d}-{number:03d}.safetensors"
        try:
            save_readable(part, path)
            digests[path.name] = files.file_digest(path)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Could not write to {folder.parent}: {error}.") from None
        PROGRESS.mark()
    return digests


def in_parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """As many at a time as fill a file."""
    part = {}
    size = 0
    for name, tensor in tensors:
        part[name] = tensor
        size += tensor.nbytes
        if size >= FILE_BYTES:
            yield part
            part = {}
            size = 0
    if part:
        yield part


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def order_tensors(token_ranks: Tensor | None) -> dict[str, Tensor]:
    return {} if token_ranks is None else {"ranks": host_copy(token_ranks)}


def memory_tensors(lanes: range, memory: Memory) -> Iterator[tuple[str, Tensor]]:
    """A copy of the memory in host memory, under the names that `SavedModel.memory` reads."""
    for row, lane in enumerate(lanes):
        yield f"{lane}.rows", torch.stack([layer[row] for layer in memory.rows]).cpu()
        yield f"{lane}.filled", host_copy(memory.filled[row])
        for name, part in memory.sinks._asdict().items() if memory.sinks else ():
            yield f"{lane}.sink_{name}", host_copy(part[row])


def write_manifest(
    folder: Path,
    config: Config,
    tokenizer: Tokenizer,
    digests: dict[str, files.FileDigest],
    training: dict[str, Any] | None = None,
    versions: Mapping[str, str | None] | None = None,
    corpus_fingerprint: str | None = None,
) -> None:
    """Completes a folder of tensors with its config, its vocabulary and, last, its manifest.

    `versions` are those of the code that the config names; by default, of what is imported.
    """
    (folder / CONFIG_FILE).write_text(to_yaml(config))
    digests = (
        digests | tokenizer.save(folder) | {CONFIG_FILE: files.file_digest(folder / CONFIG_FILE)}
    )
    manifest: dict[str, Any] = {"training": training, "files": dict(sorted(digests.items()))}
    manifest |= {"corpus_fingerprint": corpus_fingerprint} if corpus_fingerprint else {}
    versions = versions or {n: plugins.package_version(n) for n in config.own_code().values()}
    MODEL.write(folder, manifest | ({"code": versions} if versions else {}))


class _Tensors(Mapping[str, Tensor]):
    """Reads a tensor only when it is asked for."""

    def __init__(self, paths: list[Path]) -> None:
        self._path_of: dict[str, Path] = {}
        for path in paths:
            with _open(path) as file:
                self._path_of |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, name: str) -> Tensor:
        with _open(self._path_of[name]) as file:
            return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_of)

    def __len__(self) -> int:
        return len(self._path_of)


class _Mean(Mapping[str, Tensor]):
    """Computes a mean of tensors only when it is asked for."""

    def __init__(self, parts: list[Mapping[str, Tensor]]) -> None:
        self._parts = parts

    def __getitem__(self, name: str) -> Tensor:
        return reduce(torch.add, (part[name] for part in self._parts)) / len(self._parts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts[0])

    def __len__(self) -> int:
        return len(self._parts[0])


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}.") from None


class OptimizerLayout(NamedTuple):
    """How a checkpoint holds the optimizer's state."""

    kinds: list[str]  # of elementwise state, such as "exp_avg"
    whole: set[str]  # the parameters whose state is under `OPTIMIZER` instead


@dataclass(frozen=True)
class SavedModel:
    """A checkpoint or an exported model. Call `verify` before trusting its tensors."""

    folder: Path
    manifest: dict[str, Any]
    _tensors: dict[str, "_Tensors"] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def at(cls, folder: Path) -> "SavedModel":
        return cls(folder, MODEL.read(folder))

    @property
    def training(self) -> dict[str, Any]:
        """What a checkpoint knows beyond its tensors; empty for an exported model."""
        return self.manifest["training"] or {}

    @property
    def corpus_fingerprint(self) -> str | None:
        """That of the corpus or the mixture that it was trained on; None if not by `txl train`."""
        return (self.training or self.manifest)["corpus_fingerprint"]

    @cached_property
    def config(self) -> Config:
        return build_config(read_keys(self._verified(CONFIG_FILE)))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._verified(VOCAB_FILE))

    def import_layer(self, trust_code: bool) -> None:
        """Imports the model's own layer, if it has one. Call it before building the model."""
        if name := self.config.model.layer:
            if not trust_code:
                plugins.refuse_untrusted(self.folder, {"model.layer": name})
            self.check_version("model.layer", name)

    def check_version(self, key: str, name: str) -> None:
        """Imports trusted code, and warns if its package has changed since this was saved."""
        plugins.resolve(key, name)
        now = plugins.package_version(name)
        if (then := self.manifest["code"].get(name, now)) != now:
            log.warning(
                f"{self.folder} was saved with version {then} of {name}, and this is {now}."
            )

    def verify(self, *, model_only: bool = False, share: slice = slice(None)) -> None:
        for name in list(self.manifest["files"])[share]:
            if not model_only or name.startswith(
                (WEIGHTS, AVERAGE, ORDER, CONFIG_FILE, VOCAB_FILE)
            ):
                self._verified(name)

    def weights(self) -> Mapping[str, Tensor]:
        """The weights for inference: their running mean, in a run that keeps one."""
        return self.tensors(AVERAGE) or self.tensors(WEIGHTS)

    def token_ranks(self) -> Tensor | None:
        return self.tensors(ORDER).get("ranks")

    def tensors(self, kind: str) -> Mapping[str, Tensor]:
        if kind not in self._tensors:
            names = [name for name in self.manifest["files"] if name.startswith(f"{kind}-")]
            self._tensors[kind] = _Tensors([self.folder / name for name in names])
        return self._tensors[kind]

    @property
    def replicas(self) -> int:
        return len(stored["engines"]) if (stored := self.training["replicas"]) else 1

    def of_replica(self, kind: str, replica: int) -> Mapping[str, Tensor]:
        """A replica's own tensors. In a run that now has more replicas, some share theirs."""
        is_shared = self.replicas == 1
        return self.tensors(kind if is_shared else kind_in_replica(kind, replica % self.replicas))

    def weights_to_resume(self, replica: int, replicas: int) -> Mapping[str, Tensor]:
        """A replica's own weights or, if their number has changed, the mean of all replicas'."""
        if self.replicas == 1:
            return self.tensors(WEIGHTS)
        if self.replicas == replicas:
            return self.of_replica(LOCAL, replica)
        return _Mean([self.of_replica(LOCAL, number) for number in range(self.replicas)])

    def optimizer_layout(self) -> OptimizerLayout:
        names = (name for name in self.manifest["files"] if name.endswith(".safetensors"))
        stored = {name.rsplit("-", 2)[0] for name in names}
        if self.replicas > 1:
            stored = {kind.removesuffix(".0") for kind in stored if kind.endswith(".0")}
        ours = {WEIGHTS, AVERAGE, MEMORY, ORDER, OPTIMIZER, LOCAL, CHANGE}
        whole = {name.rpartition("/")[0] for name in self.of_replica(OPTIMIZER, 0)}
        return OptimizerLayout(sorted(stored - ours), whole)

    def memory(self, lanes: range) -> Memory:
        stored = self.tensors(MEMORY)

        def stacked(name: str, dim: int = 0) -> Tensor:
            return torch.stack([stored[f"{lane}.{name}"] for lane in lanes], dim)

        has_sinks = f"{lanes[0]}.sink_age" in stored
        sinks = Sinks(stacked("sink_tokens"), stacked("sink_age")) if has_sinks else None
        rows = tuple(stacked("rows", dim=1))
        return Memory(rows, stacked("filled"), self.config.compress.cmem_len, sinks)

    def _verified(self, name: str) -> Path:
        files.verify(self.folder / name, self.manifest["files"][name])
        return self.folder / name
