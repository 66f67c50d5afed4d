"""`python -m tests.cuda ARGUMENTS` runs `python ARGUMENTS` over the null driver, which it builds first if need be.

The interpreter needs a CUDA build of torch. Child processes inherit the driver.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parent / "driver"
STARTUP = Path(__file__).parent / "startup"
PACKAGES = Path(sysconfig.get_path("purelib"))
BUILT = Path(sys.prefix) / "null-driver"

_CUDA_CALL = re.compile(r"\b(?:__cudaGetKernel|cuda[A-Z]\w+|cu[A-Z]\w+|cublas\w+|nccl[A-Z]\w+)")
# These need no device, so the real libraries answer them.
_LEFT_ALONE = re.compile(r"GetError|ncclGetLastError|GetVersion$|^cuFile")


def _entry_points():
    """All that torch imports, and all that Triton's launcher calls."""
    libraries = [PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    libraries.append(PACKAGES / "torch/lib/libcaffe2_nvrtc.so")
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    launcher = "".join(path.read_text() for path in (PACKAGES / "triton/backends/nvidia").glob("driver.*"))
    names = {"cuInit", *_CUDA_CALL.findall(imported), *re.findall(r"\b(cu[A-Z]\w+)\(", launcher)}
    return sorted(name for name in names if not _LEFT_ALONE.search(name))


def build():
    # Checkouts that share an environment may have different drivers.
    sources = b"".join(path.read_bytes() for path in [*sorted(SOURCES.iterdir()), Path(__file__)])
    folder = BUILT / hashlib.sha256(sources).hexdigest()[:12]
    library = folder / "libcuda.so.1"
    if library.exists() and library.stat().st_mtime > (PACKAGES / "torch/lib").stat().st_mtime:
        return library
    headers = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]
    if not (PACKAGES / "torch/lib/libtorch_cuda.so").exists() or not all(map(Path.exists, headers)):
        sys.exit(f"The null driver needs torch's build for CUDA 13, and {sys.prefix} has none. Run `make test-cuda`.")
    folder.mkdir(parents=True, exist_ok=True)
    # Whatever the driver has no model of succeeds and does nothing.
    stubs = folder / "stubs.cpp"
    stub = 'extern "C" __attribute__((weak, visibility("default"))) int {}() {{ return 0; }}\n'
    stubs.write_text("".join(map(stub.format, _entry_points())))
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags += [f"-isystem{folder}" for folder in headers] + ["-Wl,-soname,libcuda.so.1"]
    subprocess.check_call(["g++", *flags, *SOURCES.glob("*.cpp"), stubs, "-o", folder / "new.so"])
    (folder / "new.so").replace(library)
    return library


def environment(library):
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Kernels that were tuned on made-up timings must never reach a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(BUILT / "inductor"),
        "TRITON_CACHE_DIR": str(BUILT / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # There is no model of cuDNN.
        "CUDA_CACHE_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    }


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment(build()))
