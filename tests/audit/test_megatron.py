"""Megatron-LM's dumps, written here as Megatron lays them out, and its real ones where they are at hand."""

import argparse
from pathlib import Path

import pytest
import torch

from gradloom import UsageError, diff, load_gradients

REAL = Path(__file__).parents[3] / "shared" / "data" / "megatron-dumps"
SEQUENCE, HIDDEN, FFN = 8, 4, 6


def whole_model(gated=True, layers=2):
    """Each tensor, with the dimension that tensor parallelism cuts."""
    generator, fc1 = torch.Generator().manual_seed(0), FFN * (1 + gated)
    shapes = {"embedding.word_embeddings.weight": ((10, HIDDEN), 0)}
    for layer in range(layers):
        at = f"decoder.layers.{layer}"
        shapes[f"{at}.input_layernorm.weight"] = (HIDDEN,), None
        for name, width in (("self_attention.linear_qkv", 12), ("mlp.linear_fc1", fc1)):
            shapes |= {f"{at}.{name}.weight": ((width, HIDDEN), 0), f"{at}.{name}.bias": ((width,), 0)}
            shapes[f"{at}.{name}/output0"] = (SEQUENCE, 2, width), 2
            shapes[f"{at}.{name}/input0"] = (SEQUENCE, 2, HIDDEN), "sequence"
        for name, width in (("self_attention.linear_proj", HIDDEN), ("mlp.linear_fc2", FFN)):
            shapes |= {f"{at}.{name}.weight": ((HIDDEN, width), 1), f"{at}.{name}.bias": ((HIDDEN,), None)}
            shapes[f"{at}.{name}/input0"] = (SEQUENCE, 2, width), 2
            shapes[f"{at}.{name}/output0"] = (SEQUENCE, 2, HIDDEN), "sequence"
    return {name: (torch.randn(shape, generator=generator), dim) for name, (shape, dim) in shapes.items()}


def shard(name, tensor, dim, rank, tp, gated, sequence_parallel):
    if dim is None or (dim == "sequence" and not sequence_parallel):
        return tensor
    if dim == "sequence":
        return tensor.chunk(tp)[rank]
    halves = tensor.chunk(2 if gated and "fc1" in name else 1, dim)
    return torch.cat([half.chunk(tp, dim)[rank] for half in halves], dim)


def write(root, tensors, suffix):
    for label in ("wgrads", "dgrads"):
        chunk = {name: t.clone() for name, t in tensors.items() if ("/" in name) == (label == "dgrads")}
        (root / label / "iter_0000003").mkdir(parents=True, exist_ok=True)
        torch.save({"model_chunk0": chunk}, root / label / "iter_0000003" / f"mp_rank_{suffix}.pth")


def dump(root, tp, gated=True, sequence_parallel=False, change=lambda tensors, rank: None, layers=2):
    for rank in range(tp):
        model = whole_model(gated, layers)
        tensors = {name: shard(name, *model[name], rank, tp, gated, sequence_parallel) for name in model}
        change(tensors, rank)
        write(root, tensors, f"{rank:02d}")
    return root


def assert_whole(saved, gated=True):
    found, expected = {**saved.wgrads, **saved.dgrads}, whole_model(gated)
    assert set(found) == set(expected) and not saved.left_out
    assert all(torch.equal(found[name], tensor) for name, (tensor, _) in expected.items())


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_tensor_parallel_files_are_merged(tmp_path, gated, sequence_parallel):
    saved = load_gradients(dump(tmp_path, 2, gated, sequence_parallel))
    assert saved.step == 3
    assert_whole(saved, gated)


def test_pipeline_stages_are_numbered_through(tmp_path):
    model = {name: tensor for name, (tensor, _) in whole_model().items()}
    write(tmp_path, {name: t for name, t in model.items() if "layers.1" not in name}, "00_000")
    last = {name.replace("layers.1", "layers.0"): t for name, t in model.items() if "layers.1" in name}
    write(tmp_path, {**last, "output_layer.weight": model["embedding.word_embeddings.weight"]}, "00_001")
    assert_whole(load_gradients(tmp_path))


def test_says_when_it_cannot_merge(tmp_path):
    def mixer(tensors, rank):
        tensors["decoder.layers.0.mixer.A_log"] = torch.full((3,), rank + 1.0)

    with pytest.warns(UserWarning, match="A_log can't be merged with certainty"):
        saved = load_gradients(dump(tmp_path / "b", 2, change=mixer))
    assert saved.wgrads["decoder.layers.0.mixer.A_log@mp_rank_01"].tolist() == [2, 2, 2]
    assert "can't be merged with certainty" in str(diff(dump(tmp_path / "a", 1, change=mixer), tmp_path / "b"))


def test_faults_of_one_rank_are_located(tmp_path):
    def doubled(name):
        return lambda tensors, rank: tensors[name].mul_(1 + rank)

    reference = dump(tmp_path / "a", 1)
    first = diff(reference, dump(tmp_path / "b", 2, change=doubled("decoder.layers.1.mlp.linear_fc1.weight"))).first
    assert "tensor-parallel rank 1's shard" in first.cause.text and "tensor-parallel size (2)" in first.cause.text
    first = diff(reference, dump(tmp_path / "b", 2, change=doubled("decoder.layers.0.input_layernorm.weight"))).first
    assert (first.name, first.cause.kind) == ("decoder.layers.0.input_layernorm.weight", "replicas")


def test_bad_files(tmp_path):
    file = dump(tmp_path / "a", 2) / "wgrads" / "iter_0000003" / "mp_rank_01.pth"
    with pytest.raises(UsageError, match="different models"):
        diff(tmp_path / "a", dump(tmp_path / "b", 1, layers=3))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"mp_rank_01\.pth is truncated"):
        load_gradients(tmp_path / "a")
    torch.save({"model_chunk0": argparse.Namespace()}, file)
    with pytest.raises(UsageError, match="could run code"):
        load_gradients(tmp_path / "a")
    file.unlink()
    with pytest.raises(UsageError, match="are missing"):
        load_gradients(tmp_path / "a")


@pytest.mark.skipif(not REAL.exists(), reason="needs files that Megatron-LM wrote")
def test_real_dumps():
    report = diff(REAL / "tp1", REAL / "tp2")
    assert report.ok and len(report.tensors) == 32 and max(t.error for t in report.tensors.values()) < 1e-6
    assert diff(REAL / "tp1", REAL / "tp1-other-seed").first.name == "output_layer/output0"
    assert diff(REAL / "tp1", REAL / "tp2" / "wgrads" / "iter_0000001").ok
