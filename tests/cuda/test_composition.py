"""The random combinations as rank 0 on the null driver. `conftest.py` checks each for races and for stray devices."""

import warnings
from contextlib import ExitStack

import pytest
import torch

import gradloom
from tests.composition.draws import ALL, Draw
from tests.cuda import null
from tests.cuda.neighbours import simulated_neighbours
from tests.cuda.races import checking_races
from tests.cuda.routing import even_routing


@pytest.mark.parametrize("seed", range(ALL))
@pytest.mark.tiers(quick=6, thorough=0)
def test_any_combination_starts_and_steps(seed):
    draw = Draw(seed)
    print(draw)
    for run in draw.runs:
        # Inductor would take a minute, and a graph needs batches of one shape and no branch on their values.
        options = run.options | {"dtype": torch.bfloat16, "compile": False, "cuda_graph": False, "tune": False}
        options |= {"kernels": seed % 2 == 0} | ({"merge_gemms": False} if run.refused else {})
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for context in (null.first_rank_of(run.size), null.peers_hold_the_rest(), even_routing()):
                stack.enter_context(context)
            if run.layout.pp > 1:
                stack.enter_context(simulated_neighbours(1, 1))
            engine = gradloom.parallelize(draw.model(), run.layout, **options)
            stack.callback(engine.close)
            optimizers = draw.optimizers(engine.model, engine.optimizer)
            # Other stages' hosts would have to answer.
            for step in run.steps if run.layout.pp == 1 else ():
                with checking_races():
                    engine.forward_backward(draw.losses[0], step[0])
                    engine.clip_grad_norm_(draw.max_norm)
                    engine.step(*optimizers.values())
                    engine.zero_grad()
