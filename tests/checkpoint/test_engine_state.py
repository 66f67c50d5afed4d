"""The engine's own tensors, which are no part of the model."""

from dataclasses import replace

import pytest
import torch

from gradloom.checkpoint.load import load
from gradloom.checkpoint.save import save
from gradloom.core.errors import UsageError
from gradloom.hf.frozen import SourceReader
from tests.checkpoint.common import assert_same, setup


def round_trip(folder):
    engine, _ = setup(zero=3)

    def holding(**tensors):
        return replace(engine._checkpointer.state("a test"), engine_state=tensors)

    saved = {"loads": torch.arange(6.0).view(2, 3), "count": torch.tensor(7), "dropped": torch.ones(2)}
    save(holding(**saved), folder / "now")
    save(holding(**saved), folder / "later", background=True).wait()
    for name in ("now", "later"):
        live = {"loads": torch.ones(2, 3), "count": torch.tensor(1), "added": torch.ones(4)}
        load(holding(**live), folder / name, None, SourceReader)
        assert_same(live, {"loads": saved["loads"], "count": saved["count"], "added": torch.zeros(4)})
    with pytest.raises(UsageError, match=r"the engine's loads has the shape \[2, 3\], not \[6\]"):
        load(holding(loads=torch.ones(6)), folder / "now", None, SourceReader)


def test_it_is_loaded_in_place_on_every_rank_and_zeroed_where_none_was_saved(ranks, tmp_path):
    ranks.run(2, round_trip, tmp_path)
