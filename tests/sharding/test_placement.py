from hypothesis import given, settings
from hypothesis import strategies as st

from gradloom import Layout
from gradloom.core.axes import Grid
from gradloom.sharding import owners
from gradloom.sharding.gathers import PrefetchOrder
from gradloom.sharding.placement import Param, locate, place
from tests.tiny import tiny


@st.composite
def placements(draw):
    zero = draw(st.integers(0, 3))
    layout = Layout(
        zero=zero, replicas=draw(st.integers(1, 2)), weight_shards=draw(st.integers(1, 1 if zero > 1 else 3))
    )
    grid = Grid(layout, layout.replicas * layout.weight_shards * draw(st.integers(1, 5)))
    params = []
    for i in range(draw(st.integers(1, 12))):
        itemsize = draw(st.sampled_from([2, 4]))
        owners = [None, f"p{i}"] if layout.weight_shards > 1 else ["", "a", "b"]
        params.append(
            Param(
                name=f"p{i}",
                numel=draw(st.integers(0, 70) | st.integers(16_000, 90_000)),
                dtype=itemsize,
                itemsize=itemsize,
                trainable=draw(st.booleans()),
                matrix=draw(st.booleans()),
                owner=draw(st.sampled_from(owners)),
            )
        )
    return params, place(params, grid, draw(st.sampled_from([0, 300, 1e5, 1e9])))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(placements())
def test_the_ranks_spans_tile_each_parameter_once(drawn):
    params, buckets = drawn
    assert sorted(i for bucket in buckets for unit in bucket.units for i in unit.params) == list(range(len(params)))
    for bucket in buckets:
        assert bucket.numel % bucket.shard_ways == 0
        for position, unit in enumerate(bucket.units):
            ends = [offset + params[i].numel for offset, i in zip(unit.offsets, unit.params, strict=True)]
            assert all(end <= start for end, start in zip(ends, [*unit.offsets[1:], unit.numel], strict=True))
            assert all(offset % 8 == 0 for offset in unit.offsets) and unit.numel % unit.ways == 0
            for member, i in enumerate(unit.params):
                reached = 0
                for unit_index in range(unit.ways):
                    for shard in range(bucket.shard_ways):
                        start, stop, at = locate(bucket, position, member, params[i].numel, unit_index, shard)
                        assert shard * bucket.master_numel <= at <= (shard + 1) * bucket.master_numel - (stop - start)
                        if stop > start:
                            assert start == reached
                            reached = stop
                assert reached == params[i].numel


def test_the_forecast_follows_the_last_microbatch_within_its_depth():
    forecast = PrefetchOrder([10, 10, 10, 10], [0, 1, 2, 3], depth_bytes=20)
    forecast.visit(0, False, True)
    assert forecast.upcoming() == [1, 2]
    for use in ((3, False), (1, False), (1, True), (3, True), (0, True)):
        forecast.visit(*use, True)
    forecast.end_pass({})
    forecast.visit(0, False, True)
    assert forecast.upcoming() == [3, 1]
    forecast.visit(2, False, True)
    assert forecast.upcoming() == []
    forecast.visit(1, True, True)
    assert forecast.upcoming() == [3, 0]


def test_a_parameter_is_never_summed_along_an_axis_that_cuts_it():
    grid = Grid(Layout(zero=3, replicas=2), 8)
    common = {"numel": 64, "dtype": 4, "itemsize": 4, "trainable": True, "matrix": True, "owner": "block"}
    dense, expert = place(
        [Param(name="dense", **common), Param(name="expert", sharded_by=("shard",), **common)], grid, 0
    )
    assert (dense.units[0].ways, dense.shard_ways, dense.replica_ways) == (4, 1, 2)
    assert (expert.units[0].ways, expert.shard_ways, expert.replica_ways) == (1, 1, 2)


def test_no_bucket_ends_inside_layers_that_one_gemm_takes():
    model = tiny("qwen2")
    params = owners.describe(model, Layout(zero=1), {}, {})
    buckets = place(params, Grid(Layout(zero=1), 2), bucket_bytes=1)
    names = [[params[i].name.split(".")[-2] for i in bucket.units[0].params] for bucket in buckets]
    assert ["q_proj", "k_proj", "v_proj"] * 2 in names and ["gate_proj", "up_proj"] in names
    assert {len(found) for found in names} == {1, 2, 6}
