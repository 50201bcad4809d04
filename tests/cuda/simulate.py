"""Runs a command on simulated GPUs, which it builds first if their sources have changed.

    .venv-cuda/bin/python -m tests.cuda.simulate deepspeed launch/train.py train.steps=5

These variables control the device:

    SIMULATED_GPUS     how many there are; by default 1
    SIMULATED_TRACES   a folder, in which each process writes a trace named by its id
    SIMULATED_CRASH    the name of a kernel that makes an illegal memory access
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("device")
PACKAGES = Path(sysconfig.get_path("purelib"))
BUILT = Path(sys.prefix) / "simulated"
LIBRARY = BUILT / "libcuda.so.1"

CALL = re.compile(r"\b(?:__cuda|cuda|cu|cublas|nccl)[A-Z]\w+")
# The real libraries answer these without a GPU.
LEFT_REAL = re.compile(r"cudaGetError|ncclGet(Version|ErrorString|LastError)|cuFile")


def calls_to_replace():
    """Every CUDA function that torch imports, and the whole driver, since Triton links to it."""
    libraries = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    paths = [PACKAGES / f"torch/lib/lib{name}.so" for name in libraries]
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *paths], text=True)
    header = (PACKAGES / "nvidia/cu13/include/cuda.h").read_text()
    names = {*CALL.findall(imported), *re.findall(r"\bcu[A-Z]\w+", header)}
    return sorted(name for name in names if not LEFT_REAL.match(name))


def build():
    BUILT.mkdir(exist_ok=True)
    # Weak definitions, which those in SOURCES replace.
    missing = BUILT / "missing.c"
    missing.write_text(
        "int simulated_missing(const char*);\n"
        + "".join(
            f'__attribute__((weak)) int {name}() {{ return simulated_missing("{name}"); }}\n'
            for name in calls_to_replace()
        )
    )
    headers = [f"-isystem{PACKAGES}/nvidia/{name}/include" for name in ("cu13", "nccl")]
    options = ["-O1", "-Wall", "-Wno-narrowing", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY.name}"]
    sources = [*SOURCES.glob("*.cpp"), "-xc", missing]
    subprocess.run(["g++", *options, *headers, *sources, "-o", LIBRARY], check=True)


def environment():
    return os.environ | {
        "LD_PRELOAD": str(LIBRARY),
        "TRITON_LIBCUDA_PATH": str(BUILT),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SIMULATED_GPUS": os.environ.get("SIMULATED_GPUS", "1"),
        # cuDNN is not simulated, so sdpa has to use one of torch's own kernels.
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        # Timings of kernels that never ran must not reach the caches that real GPUs use.
        "XDG_CACHE_HOME": str(BUILT / "cache"),
        "TRITON_HOME": str(BUILT / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILT / "cache" / "inductor"),
    }


if __name__ == "__main__":
    changed = max(path.stat().st_mtime for path in [*SOURCES.iterdir(), Path(__file__)])
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime < changed:
        build()
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
