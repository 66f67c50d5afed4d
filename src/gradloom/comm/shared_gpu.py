"""Running more NCCL ranks on one machine than it has GPUs, to check a layout's values on a single card."""

import os

import torch


def share_gpus(rank: int) -> int:
    """Return the index of this local rank's GPU, assigned round-robin. Call it before NCCL starts in this process."""
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    host, index = divmod(rank, torch.cuda.device_count())
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts. The others keep their real links.
    if host:
        os.environ.update(NCCL_HOSTID=f"host{host}", NCCL_IB_DISABLE="1")
    return index
