"""How a model's layers come to call our attention."""

import pytest
import torch

from gradloom.attention.documents import Bounds, Documents
from gradloom.attention.function import LOCAL
from gradloom.attention.interface import document_mask
from tests.tiny import tiny


@pytest.mark.thorough
def test_a_mask_that_dies_while_the_compiler_works_leaves_the_config_alone_until_later():
    """The collector may free one at any time. A backend runs inside the compiler, so here it does that."""
    decoder = tiny().model
    config = decoder.config
    own = config._attn_implementation
    documents = Documents(torch.zeros(1, 4, dtype=torch.int32), torch.tensor(Bounds(1, 4, flash4=False)), None)
    masks = [document_mask(decoder, documents, 0, LOCAL)]
    seen = []

    def backend(graph, inputs):
        masks.clear()
        seen.append(config._attn_implementation)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == [f"gradloom_{own}"]
    document_mask(decoder, documents, 0, LOCAL)
    assert config._attn_implementation == own
