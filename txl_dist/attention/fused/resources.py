"""The registers and shared memory that a launch needs, from the compiler. It needs no GPU."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from txl_dist.attention.fused.configs import KernelConfig
from txl_dist.attention.fused.launch import Launch


class Resources(NamedTuple):
    """Shared memory for one program, and registers and spills for one thread."""

    shared_bytes: int
    registers: int
    spilled_bytes: int


def resources(launch: Launch, config: KernelConfig, capability: int) -> Resources:
    """Compiles the launch's kernel for an NVIDIA GPU: a capability of 90 means sm_90."""
    compiled = compile_launch(launch, config, capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"REG:(\d+) STACK:(\d+)", usage)
    assert found, usage
    return Resources(compiled.metadata.shared, int(found[1]), int(found[2]))


def compile_launch(launch: Launch, config: KernelConfig, capability: int) -> Any:
    """The kernel as this launch would compile it.

    Triton specialises a kernel on its arguments' alignment, which changes its loads and so its
    registers. Only Triton's own binder, with one private method, gives exactly that choice.
    """
    kernel = launch.kernel
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    debug = triton.knobs.runtime.debug
    settings = {"num_warps": config.warps, "num_stages": config.stages, "debug": debug}
    options, *specialisation = kernel._pack_args(
        backend, settings, *bind(*launch.tensors, *launch.numbers, **settings)
    )
    return triton.compile(ASTSource(kernel, *specialisation), target, vars(options))
