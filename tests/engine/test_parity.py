import pytest

from tests.engine.zoo import BASIC, LAYOUTS, build, check, on


def _plain(layout, **options):
    check(build(), layout, steps=3, **options)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("recompute", [False, True, "selective"])
@pytest.mark.tiers(quick="False-False-zero1x3", thorough=18)
def test_every_layout_equals_plain(ranks, name, fuse, recompute):
    on(ranks, name, _plain, fuse_wgrad=fuse, recompute=recompute)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize(
    "options",
    [
        {"bucket_mib": 0},
        {"bucket_mib": 100},
        {"negotiate": False},
        {"keep_gathered": True},
        {"prefetch_mib": 1},
        {"deterministic": True},
        {"conditional": "blocks.1"},
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1, thorough=6)
def test_options_keep_the_gradient(ranks, name, options):
    on(ranks, name, _plain, **options)
