"""Compiles the kernels for real GPUs, with none present, and reports what they would use."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import product
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from txl_dist.attention.fused import kernels
from txl_dist.attention.fused.op import constants

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block may have, by capability
HEAD_WIDTHS = (41, 64, 80, 128)

_FORWARD_VARIANTS = {
    "forward, dropout": {"DROPOUT": True, "KEEP": True},
    "forward": {"DROPOUT": False, "KEEP": True},
    "forward, inference": {"DROPOUT": False, "KEEP": False},
}
_OTHER_TYPES = dict.fromkeys(("TileMax", "LogSum", "Mean", "DBiases"), "*fp32")
_OTHER_TYPES |= {"FirstKey": "*i32", "Seed": "*i64"}
_OTHER_TYPES |= dict.fromkeys(("scale", "score_scale", "dropout_scale"), "fp32")
_SIZES = {"B", "H", "T", "K", "P", "T_PADDED", "K_PADDED", "DISTANCES", "drop_below"}


def kernel_report(
    capabilities: tuple[int, ...] = tuple(SHARED_BYTES),
    widths: tuple[int, ...] = HEAD_WIDTHS,
    dtypes: tuple[str, ...] = ("bf16", "fp16"),
) -> Iterator[dict[str, Any]]:
    variants = [(name, kernels.forward, flags) for name, flags in _FORWARD_VARIANTS.items()]
    variants += [("backward, queries", kernels.backward_queries, {})]
    variants += [("backward, keys", kernels.backward_keys, {})]
    for capability, width, dtype, (name, kernel, flags) in product(
        capabilities, widths, dtypes, variants
    ):
        compiled = _compile(kernel, constants(width) | flags, dtype, capability)
        registers, spilled = _registers_and_spills(compiled.asm["cubin"])
        yield {
            "kernel": name,
            "target": f"sm_{capability}",
            "head_width": width,
            "dtype": dtype,
            "shared_bytes": compiled.metadata.shared,
            "fits": compiled.metadata.shared <= SHARED_BYTES[capability],
            "registers": registers,
            "spilled_bytes": spilled,
        }


def _compile(kernel: Any, settings: dict[str, Any], dtype: str, capability: int) -> Any:
    options = {name: settings.pop(name) for name in ("num_warps", "num_stages")}
    signature, aligned = {}, {}
    for i, name in enumerate(kernel.arg_names):
        is_stride = name.endswith(("_lane", "_head", "_row"))
        kind = "i32" if is_stride or name in _SIZES else _OTHER_TYPES.get(name, f"*{dtype}")
        signature[name] = "constexpr" if name in settings else kind
        # What Triton finds at launch, and builds its pipelined loads on.
        padded = name in ("T_PADDED", "K_PADDED", "DISTANCES")
        if signature[name][0] == "*" or padded or (is_stride and settings["D"] % 16 == 0):
            aligned[(i,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, settings, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def _registers_and_spills(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"REG:(\d+) STACK:(\d+)", usage)
    assert found, usage
    return int(found[1]), int(found[2])
