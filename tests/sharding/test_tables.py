"""Tables that are looked up on their shards, against one process."""

import copy

import pytest
import torch
import transformers
from torch import nn

import gradloom
from gradloom.model.info import ModelInfo
from gradloom.sharding.tables import find_tables
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.recurrent.families import build, skip_if_missing
from tests.recurrent.test_families import batches
from tests.skipping.common import start
from tests.tensor_parallel.common import check_step
from tests.tiny import loss_by_document

ROWS = 23


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(ROWS, 6, padding_idx=3)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x).tanh()
        return x + self.table((2 * ids) % ROWS)


def squares(model, ids):
    return model(ids).square().sum(), ids.numel()


def sharded(**options):
    model = Lookups()
    gradloom.annotate(model, tables=[model.table])
    return start(model, **{"zero": 3, **options})


def _uneven(**options):
    """Rank 0 has no micro-batch, and each further rank has one more."""
    plain = Lookups()
    engine = sharded(**options)
    generator = torch.Generator().manual_seed(1)
    data = [[torch.randint(ROWS, (2, 5 + n), generator=generator) for n in range(rank)] for rank in range(4)]
    data = data[: engine.data_size]
    optimizers = (
        engine.optimizer(torch.optim.AdamW, lr=0.1, eps=1e-3),
        torch.optim.AdamW(plain.parameters(), 0.1, eps=1e-3),
    )
    for _ in range(2):
        everything = [ids for own in data for ids in own]
        loss, expected = plain_gradients(plain, squares, everything)
        with hostile():
            torch.testing.assert_close(engine.evaluate(squares, data[engine.data_rank]).loss.cpu(), loss.float())
            engine.forward_backward(squares, data[engine.data_rank])
        assert_gradients_equal(engine.full_gradients(), expected)
        for name, param in plain.named_parameters():
            param.grad = expected[name].float()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return len(engine.model.table.weight)


@pytest.mark.parametrize(
    ("size", "options", "rows"),
    [(3, {}, 8), (4, {"replicas": 2}, 12), (4, {"zero": 1, "weight_shards": 2}, 12), (2, {"fuse_wgrad": False}, 12)],
    ids=["zero3", "replicas", "weight-shards", "unfused"],
)
@pytest.mark.tiers(quick="zero3", thorough=["weight-shards"])
def test_ranks_serve_each_others_lookups(ranks, size, options, rows):
    assert ranks.run(size, _uneven, **options) == [rows] * size


@pytest.mark.gpu
@pytest.mark.thorough
def test_gpus_serve_each_others_lookups(gpu_ranks):
    assert gpu_ranks.run(3, _uneven) == [8] * 3


def _steps_from(checkpoint, save, is_sharded, **options):
    """Every rank has the same batch, so the step is the same under any layout."""
    engine = sharded(**options) if is_sharded else start(Lookups(), **options)
    optimizer = engine.optimizer(torch.optim.AdamW, lr=0.1, eps=1e-3)
    if checkpoint:
        engine.load(checkpoint, optimizer)
    for _ in range(2 if save is None and checkpoint is None else 1):
        engine.forward_backward(squares, [torch.arange(ROWS)[None]])
        optimizer.step()
        optimizer.zero_grad()
    if save:
        engine.save(save, optimizer)
    return engine.full_state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_loads_under_another_layout(ranks, tmp_path, before, after):
    ranks.run(3, _steps_from, None, tmp_path / "saved", before)
    resumed = ranks.run(2, _steps_from, tmp_path / "saved", None, after)[0]
    assert_gradients_equal(resumed, ranks.run(2, _steps_from, None, None, False)[0])


def _misuse(kind):
    engine = sharded()
    ids = torch.tensor([[1, ROWS if kind == "index" and engine.rank else 2]])

    def loss_fn(model, ids):
        total, count = squares(model, ids)
        return total + (model.table.weight.sum() if kind == "weight" else 0), count

    with pytest.raises(gradloom.GradloomError, match="an index outside" if kind == "index" else "outside its own"):
        engine.forward_backward(loss_fn, [ids])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["index", "weight"])
def test_misuse_is_an_error_on_all_ranks(ranks, kind):
    ranks.run(2, _misuse, kind)


def test_a_tied_table_is_refused():
    model = Lookups()
    model.head = nn.Linear(6, ROWS)
    model.head.weight = model.table.weight
    gradloom.annotate(model, tables=[model.table])
    with pytest.raises(gradloom.UsageError, match="its weight is tied"):
        gradloom.parallelize(model)


def _qwen4(folder, **options):
    model = build("qwen4_moe")
    plain = copy.deepcopy(model)
    gradloom.annotate(model, tables=["*.ngram_embedding"])
    engine = start(model, zero=3, **options)
    data = [batch for rank in range(engine.data_size) for batch in batches(rank)]
    with hostile():
        check_step(engine, plain, gradloom.causal_lm_loss, data, loss_by_document)
    name = "model.layers.2.ple.ple_embedding.ngram_embedding.weight"
    assert engine.spec(model.get_parameter(name)).local_shape[0] == len(plain.get_parameter(name)) // 2
    engine.zero_grad()
    engine.export(folder)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    assert torch.equal(exported.get_parameter(name), plain.get_parameter(name))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"ep": 2, "recompute": True}),
        (2, {"cp": 2, "recompute": "selective"}),
        (4, {"tp": 2, "sequence_parallel": True}),
    ],
    ids=["ep", "cp", "sp"],
)
@pytest.mark.tiers(thorough=["ep"])
def test_qwen4s_ngrams(ranks, tmp_path, size, options):
    skip_if_missing("qwen4_moe")
    ranks.run(size, _qwen4, tmp_path / "export", **options)


@pytest.mark.slow
def test_qwen4s_full_table_is_found_by_its_size():
    skip_if_missing("qwen4_moe")
    config = transformers.AutoConfig.for_model("qwen4_moe_text", num_hidden_layers=4, ple_layer_ids=[2], eos_token_id=1)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert list(find_tables(ModelInfo.of(model))) == ["model.layers.1.ple.ple_embedding.ngram_embedding"]
