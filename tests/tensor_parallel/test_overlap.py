"""The switches change when transfers run, and never the gradient."""

import copy
import itertools
import warnings
from contextlib import contextmanager
from dataclasses import fields
from unittest.mock import patch

import pytest
import torch

from gradloom import Overlap, UsageError
from gradloom.grads.linear import Gemm
from gradloom.testing import hostile, recorded
from tests.tensor_parallel.common import MLP_PLAN, OFF, Net, build, check_parity, check_step, points, square_loss, start
from tests.tiny import own_loss, text

SWITCHES = [field.name for field in fields(Overlap)]


def every_combination(sequence_parallel, switches):
    for values in itertools.product((False, True), repeat=len(switches)):
        overlap = Overlap(**dict(zip(switches, values, strict=True)))
        with hostile(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*atomic")
            options = {"sequence_parallel": sequence_parallel, "tp_plan": MLP_PLAN, "tp_overlap": overlap}
            check_parity(Net(depth=1), square_loss, points(1), tp=torch.distributed.get_world_size(), **options).close()


@pytest.mark.parametrize(
    ("size", "sequence_parallel", "switches"),
    [
        (2, True, SWITCHES),
        (4, True, list(OFF)),
        (2, False, list(OFF)),
        pytest.param(3, False, SWITCHES, marks=pytest.mark.slow),
    ],
)
@pytest.mark.tiers(thorough=["2-True-switches0", "4-True-switches1"])
def test_every_combination_gives_the_same_gradient(ranks, size, sequence_parallel, switches):
    ranks.run(size, every_combination, sequence_parallel, switches)


@contextmanager
def timeline():
    """Transfers, and between them "gemm" for a forward or dgrad GEMM and "wgrad" for a weight gradient's."""
    mm, wgrad = torch.mm, Gemm.wgrad
    with (
        recorded() as events,
        patch.object(torch, "mm", lambda *a, **k: (events.append("gemm"), mm(*a, **k))[1]),
        patch.object(Gemm, "wgrad", lambda *a: (events.append("wgrad"), wgrad(*a))[1]),
    ):
        yield events


def hidden(events):
    """For each tag, the kinds of GEMM that ran while a transfer of it was in flight."""
    flying, found = [], {}
    for event in events:
        if isinstance(event, str):
            for tag in flying:
                found.setdefault(tag, set()).add(event)
        elif event.group == "tp" and ".mlp." in event.tag:
            (flying.append if event.phase == "launch" else flying.remove)(event.tag)
    return found


def hidden_in_step(engine):
    with timeline() as events:
        engine.forward_backward(square_loss, points(1))
    engine.model.zero_grad()
    return hidden(events)


HIDES = {
    "split_ag": {"blocks.0.mlp.up input": {"gemm"}, "blocks.0.mlp.down output gradient": {"gemm"}},
    "split_rs": {"blocks.0.mlp.down output": {"gemm"}},
    "bulk_dgrad": {"blocks.0.mlp.up saved input": {"gemm"}},
    "bulk_wgrad": {"blocks.0.mlp.up input gradient": {"wgrad"}},
}


def one_switch(switch, sequence_parallel):
    """Two engines in one process, used in turn."""
    options = {"sequence_parallel": sequence_parallel, "tp_plan": MLP_PLAN}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        on = start(Net(depth=1), tp_overlap=Overlap(**{**OFF, switch: True}), **options)
        off = start(Net(depth=1), tp_overlap=Overlap(**OFF), **options)
        found = [hidden_in_step(engine) for engine in (on, off, on)]
    return found, [str(warning.message) for warning in said if "atomic" in str(warning.message)]


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.tiers(quick=1)
def test_each_switch_puts_its_transfer_in_flight_during_its_gemm(ranks, switch):
    expected = HIDES[switch.replace("atomic_gemm", "split")]
    (first, said), (second, also_said) = ranks.run(2, one_switch, switch, True)
    assert first == second == [expected, {}, expected]
    assert [("split form" in text) for text in said + also_said] == [True] * ("atomic" in switch)


def test_without_sequence_parallelism_the_all_reduce_hides_behind_wgrad(ranks):
    for found, _ in ranks.run(2, one_switch, "bulk_wgrad", False):
        assert found == [HIDES["bulk_wgrad"], {}, HIDES["bulk_wgrad"]]


def per_layer():
    overlap = {
        "*": Overlap(**{**OFF, "split_rs": True}),
        "blocks.1": None,
        "1.mlp.up": Overlap(**{**OFF, "bulk_wgrad": True}),
    }
    found = hidden_in_step(start(Net(), sequence_parallel=True, tp_plan=MLP_PLAN, tp_overlap=overlap))
    assert found == {"blocks.0.mlp.down output": {"gemm"}, "blocks.1.mlp.up input gradient": {"wgrad"}}
    for wrong, message in [
        ({"self_attn.q_proj": True, "self_attn.k_proj": None}, "share one transfer"),
        ({"input_layernorm": True}, "'input_layernorm', which is not a sharded layer"),
        ({"mlp": "yes"}, r"tp_overlap\['mlp'\] must be"),
        ("split_ag", "tp_overlap must be"),
    ]:
        model = build()
        with pytest.raises(UsageError, match=message):
            start(model, tp_overlap=wrong)
        assert not any("forward" in vars(module) for module in model.modules())


def test_overrides_for_single_layers(ranks):
    ranks.run(2, per_layer)


def traffic(sequence_parallel):
    model = build("qwen3", num_hidden_layers=3)
    plain, engine = copy.deepcopy(model), start(model, sequence_parallel=sequence_parallel)
    check_step(engine, plain)
    model.zero_grad()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(tuple(t.shape)), t)[1], lambda t: t):
        model.model(**text(rows=2, length=11))
    with recorded() as events:
        engine.forward_backward(own_loss, [text()])
    launches = [event for event in events if event.phase == "launch" and event.group == "tp"]
    others = [event.tag for event in launches if not event.tag.startswith(("model.", "lm_head"))]
    return [(e.kind, e.tag.removeprefix("model.layers.1.")) for e in launches if "layers.1" in e.tag], others, saved


def test_siblings_share_one_transfer_and_only_the_split_input_is_saved(ranks):
    qkv, gate_up = "self_attn.q_proj+k_proj+v_proj", "mlp.gate_proj+up_proj"
    found, others, saved = ranks.run(2, traffic, True)[0]
    assert found == [
        ("all_gather", f"{qkv} input"),
        ("reduce_scatter", "self_attn.o_proj output"),
        ("all_gather", f"{gate_up} input"),
        ("reduce_scatter", "mlp.down_proj output"),
        ("all_gather", "mlp.down_proj output gradient"),
        ("all_gather", f"{gate_up} saved input"),
        ("reduce_scatter", f"{gate_up} input gradient"),
        ("all_gather", "self_attn.o_proj output gradient"),
        ("all_gather", f"{qkv} saved input"),
        ("reduce_scatter", f"{qkv} input gradient"),
    ]
    assert len(others) == 1, "all partial weight gradients go in one collective"
    # Only the final norm, after the stack, keeps whole hidden states.
    last_split = max(index for index, shape in enumerate(saved) if shape == (1, 11, 16))
    assert (2, 11, 16) not in saved[:last_split]
    assert [kind for kind, _ in ranks.run(2, traffic, False)[0][0]] == ["all_reduce"] * 4
