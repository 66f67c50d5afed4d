"""The host's costs don't grow with the job, and the simulation that shows it counts what real ranks do."""

import math

import pytest

from benchmarks.scale import measure, simulate

MODEL = {"layers": 2, "width": 16}


@pytest.mark.parametrize("size", [5, pytest.param(8, marks=pytest.mark.slow), pytest.param(17, marks=pytest.mark.slow)])
def test_real_ranks_confirm_the_simulated_counts(ranks, tmp_path, size):
    real, simulated = ranks.run(size, measure, tmp_path, **MODEL), simulate(size, **MODEL)
    for rank, costs in simulated.items():
        for phase, cost in costs.items():
            for count in ("sockets", "messages", "collectives"):
                assert cost[count] == real[rank][phase][count], (rank, phase, count)
            assert cost["bytes"] == pytest.approx(real[rank][phase]["bytes"], rel=0.25), (rank, phase)
    busiest = simulated[max(simulated)]
    assert all(costs[phase]["messages"] <= busiest[phase]["messages"] for costs in real[1:] for phase in busiest)


def test_no_rank_but_the_first_pays_more_than_the_logarithm_of_the_job():
    small, large = (simulate(size, **MODEL)[size // 2] for size in (32, 512))
    for phase, cost in large.items():
        assert cost["collectives"] == small[phase]["collectives"], phase
        for count in ("sockets", "messages", "bytes"):
            assert 0 < cost[count] <= 1.05 * small[phase][count] * math.log(512, 32), (phase, count)
