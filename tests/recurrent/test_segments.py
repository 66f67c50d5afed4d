"""The arithmetic of forests, against following each token's parents."""

import numpy as np
import pytest
import torch

from gradloom.recurrent.segments import NONE, Forest


def forests():
    """Runs of tokens that start a document, or fork off any earlier token."""
    rng = np.random.default_rng(0)
    for _ in range(100):
        parents = np.arange(rng.integers(1, 30)) - 1
        for token in np.flatnonzero(rng.random(len(parents)) < rng.random()):
            parents[token] = rng.choice([NONE, rng.integers(NONE, token)])
        distances = torch.tensor(np.where(parents == NONE, 0, np.arange(len(parents)) - parents), dtype=torch.int32)
        documents = []
        for token, parent in enumerate(parents):
            documents.append([token] if parent == NONE else [*documents[parent], token])
        yield Forest.of(distances[None], torch.device("cpu")), documents


def test_branches_have_each_token_once_after_its_documents_earlier_ones():
    for forest, documents in forests():
        branches = list(forest.branches())
        assert [token for branch in branches for token in range(branch.start, branch.end)] == [*range(len(documents))]
        assert all(branch.document.tolist() == documents[branch.end - 1] for branch in branches)


def test_level_by_level_each_token_gets_the_state_of_its_document():
    for forest, documents in forests():
        finals = None
        states = []
        for level in forest.levels:
            initial = [[]] * len(level.spans) if finals is None else [finals[index] for index in level.parents]
            finals = []
            for state, (start, end) in zip(initial, level.spans, strict=True):
                states += [[*state, *range(start, token + 1)] for token in range(start, end)]
                finals.append(states[-1])
        order, inverse = forest.by_level
        assert order.tolist() == [state[-1] for state in states]
        assert [states[index] for index in inverse] == documents


@pytest.mark.parametrize("reach", [0, 1, 3])
def test_a_convolution_sees_each_tokens_own_history(reach):
    for forest, documents in forests():
        sources, places = (indices.tolist() for indices in forest.with_history(reach))
        zeros = [len(documents)] * reach
        windows = [sources[place - reach : place + 1] for place in places]
        assert windows == [(zeros + document)[-reach - 1 :] for document in documents]
