"""The gathered operand of weight gradients that a pipeline puts off."""

from torch import Tensor

from gradloom.comm.group import Group
from gradloom.grads.ledger import Sink


class Regather:
    """Runs ahead of their GEMMs. If those have long to wait, it keeps only this rank's tokens meanwhile."""

    def __init__(self, whole: Tensor, group: Group, tag: str) -> None:
        self._whole, self._group, self._tag = whole, group, tag
        self._own: Tensor | None = None

    def _parts(self) -> Tensor:
        return self._whole.new_empty(0).set_(self._whole.untyped_storage()).view(self._group.size, -1)

    def shrink(self) -> None:
        self._own = self._parts()[self._group.rank].clone()
        self._whole.untyped_storage().resize_(0)

    def __call__(self) -> None:
        if self._own is not None:
            self._whole.untyped_storage().resize_(self._own.nbytes * self._group.size)
            self._group.all_gather(self._parts(), self._own, self._tag).wait()


def allow_regather(sink: Sink, whole: Tensor, group: Group, name: str) -> None:
    """`whole` views all ranks' equal parts, which fill its memory. Only weight gradients will read it."""
    if (running := sink.running) is not None and running.deferred is not None and whole.numel():
        running.deferred.append(Regather(whole, group, f"{name} operand"))
