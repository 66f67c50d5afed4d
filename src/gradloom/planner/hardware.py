"""The GPUs that gradloom knows, by their makers' data sheets. Imports no torch."""

from typing import NamedTuple


class Hardware(NamedTuple):
    """Nominal figures for one GPU. Link speeds are for one direction."""

    name: str
    """As it stands in the device's own name."""
    tflops: float
    """Dense bf16, summed in fp32."""
    memory_gib: float
    """What CUDA reports."""
    memory_gb_per_s: float
    node_gb_per_s: float
    network_gbit_per_s: float
    host_gb_per_s: float
    has_fp8: bool


GPUS = {
    "gb200": Hardware("GB200", 2500, 184, 8000, 900, 400, 225, has_fp8=True),
    "b200": Hardware("B200", 2250, 178, 8000, 900, 400, 64, has_fp8=True),
    "h200-nvl": Hardware("H200 NVL", 835, 139, 4800, 64, 200, 64, has_fp8=True),
    "h200": Hardware("H200", 989, 139, 4800, 450, 400, 64, has_fp8=True),
    "h100-pcie": Hardware("H100 PCIe", 756, 79, 2000, 64, 200, 64, has_fp8=True),
    "h100-nvl": Hardware("H100 NVL", 835, 93, 3900, 64, 200, 64, has_fp8=True),
    "h100": Hardware("H100", 989, 79, 3350, 450, 400, 64, has_fp8=True),
    "a100": Hardware("A100", 312, 79, 2039, 300, 200, 32, has_fp8=False),
    "a100-40gb": Hardware("A100", 312, 39.5, 1555, 300, 200, 32, has_fp8=False),
    "l40s": Hardware("L40S", 362, 44, 864, 32, 50, 32, has_fp8=True),
    "l4": Hardware("L4", 121, 22, 300, 32, 25, 32, has_fp8=True),
    "mi300x": Hardware("MI300X", 1307, 191, 5300, 448, 400, 64, has_fp8=True),
    "rtx-a6000": Hardware("RTX A6000", 155, 47.4, 768, 32, 25, 32, has_fp8=False),
    # Consumer cards reach each other only through the host, which halves their link.
    "rtx5090": Hardware("RTX 5090", 210, 31.4, 1792, 32, 10, 64, has_fp8=True),
    "rtx5080": Hardware("RTX 5080", 113, 15.5, 960, 32, 10, 64, has_fp8=True),
    "rtx4090": Hardware("RTX 4090", 165, 23.5, 1008, 16, 10, 32, has_fp8=True),
    "rtx4080": Hardware("RTX 4080", 97, 15.6, 717, 16, 10, 32, has_fp8=True),
    "rtx3090": Hardware("RTX 3090", 71, 23.6, 936, 16, 10, 32, has_fp8=False),
    "rtx3060": Hardware("RTX 3060", 25, 11.6, 360, 16, 10, 32, has_fp8=False),
}
"""Of two whose names both match a device's, the first counts."""


def gpu_named(device_name: str) -> str | None:
    """Returns the key in `GPUS` of the card that CUDA calls so."""
    words = f" {device_name.replace('-', ' ').replace('GH200', 'H200')} "
    return next((key for key, gpu in GPUS.items() if f" {gpu.name} " in words), None)


def peak_flops(device_name: str) -> float | None:
    key = gpu_named(device_name)
    return None if key is None else GPUS[key].tflops * 1e12
