"""Checking that every chunk gives the model the same inputs, although each runs the loss function for itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.comm.device_errors import DeviceErrorFlags, Fault
from gradloom.comm.same_data import checksum
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.remote import RemoteTensor
from gradloom.core.trees import tensors_in


class Inputs(NamedTuple):
    """A summary of the arguments of the model's first layer."""

    origins: list[int | str]
    """For each tensor: its index among the batch's tensors, or "computed", or "remote"."""
    checksums: Tensor | None
    """[computed tensors, 2]: a sum, and by how much it may differ."""


class InputCheck:
    """The stages have compared their batches. So a tensor that comes straight from the batch costs nothing here."""

    def __init__(self, batch: object, device: torch.device, errors: DeviceErrorFlags) -> None:
        self._device = device
        self._errors = errors
        self._batch = [(tensor, torch_compat.any_version(tensor)) for tensor in tensors_in(batch)]

    def summarise(self, arguments: Any) -> Inputs:
        untouched = {
            id(tensor): index
            for index, (tensor, version) in enumerate(self._batch)
            if version == torch_compat.any_version(tensor)
        }
        self._batch = []
        origins: list[int | str] = []
        checksums = []
        for tensor in tensors_in(arguments):
            origins.append("remote" if isinstance(tensor, RemoteTensor) else untouched.get(id(tensor), "computed"))
            if origins[-1] == "computed":
                checksums.append(checksum(tensor).to(self._device, non_blocking=True))
        return Inputs(origins, torch.stack(checksums) if checksums else None)

    def compare(self, name: str, ours: Inputs, theirs: Inputs, may_wait: bool) -> None:
        """Raise if they differ. Unless the host `may_wait` for the device, different values raise at the next step."""
        if "remote" in ours.origins + theirs.origins:
            return
        differs = ours.origins != theirs.origins
        if not differs and ours.checksums is not None and theirs.checksums is not None:
            slack = torch.maximum(ours.checksums[:, 1], theirs.checksums[:, 1])
            too_far = ((ours.checksums[:, 0] - theirs.checksums[:, 0]).abs() > slack).any()
            if may_wait or too_far.is_cpu:
                differs = bool(too_far)
            else:
                self._errors.flag(Fault.DATA).bitwise_or_(too_far)
                self._errors.copy_to_host()
        if differs:
            raise GradloomError(
                f"The chunks of the pipeline give {name} different inputs. Under pp each runs the loss function for "
                "itself, and only the last runs it to its end. So it must take what it needs from its batch, from the "
                "default random generators, or from state that changes between steps."
            )
