"""Pipeline schedules for property tests."""

from hypothesis import strategies as st

from gradloom.pipeline.schedules import NAMES, PipelineSchedule


@st.composite
def schedules(draw):
    name, stages = draw(st.sampled_from(NAMES)), draw(st.integers(2, 7))
    each = {"1f1b": 1, "interleaved": draw(st.integers(2, 4)), "zbv": 2}[name]
    return PipelineSchedule(name, stages, each * stages, name == "zbv" and draw(st.booleans()))


def usual(name, stages=4):
    return PipelineSchedule(name, stages, stages * (1 + (name != "1f1b")), name == "zbv")
