"""Attention in both directions inside images, against a dense mask."""

from dataclasses import replace

import pytest
import torch

from gradloom.attention import function
from gradloom.attention.checks import Case, check_kernel
from gradloom.attention.images import WithImages


class WithPictures(Case):
    """Each sequence has images of 40 and 256 tokens side by side, and one that ends it. Documents may divide them."""

    def documents(self, device):
        on_host = super().documents(torch.device("cpu"))
        sees_next = torch.zeros(2, self.length, dtype=torch.uint8)
        for start, stop in ((3, 43), (43, 299), (self.length - 70, self.length)):
            sees_next[:, start : stop - 1] = 1
        sees_next[:, :-1] &= on_host.ids.diff() == 0
        return replace(super().documents(device), sees_next=sees_next)

    def visible(self, documents):
        images = (1 - documents.sees_next.long()).roll(1, 1).cumsum(1).to(documents.ids.device)
        ahead = (images[:, :, None] == images[:, None]).triu()
        return super().visible(documents) | ahead[:, -(self.queries or self.length) :]


CASES = {
    "plain": WithPictures(length=400, width=64),
    "packed": WithPictures(length=700, width=256, mean_document=200),
    "window": WithPictures(length=400, width=128, window=100, mean_document=300),
    "last-queries": WithPictures(length=400, width=64, queries=200),
    "softcap": WithPictures(length=400, width=64, softcap=2.0),
}


@pytest.mark.tiers(quick="window")
@pytest.mark.parametrize("case", CASES)
def test_on_the_cpu(case):
    assert check_kernel(WithImages(function.kernel_for, 0), torch.device("cpu"), torch.float32, CASES[case]) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case):
    assert check_kernel(WithImages(function.kernel_for, 0), torch.device("cuda"), torch.bfloat16, CASES[case]) is None
