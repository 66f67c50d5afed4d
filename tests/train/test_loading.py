import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gradloom.core.errors import UsageError
from gradloom.hf.loading import empty_model, find_model, load_tokenizer
from gradloom.hf.stored import stored_weights, weights_checksum, weights_digest
from tests.train.support import TINY, llama


def streamed(folder):
    source = find_model(str(folder))
    model = empty_model(source)
    assert all(param.is_meta for param in model.parameters())
    return stored_weights(source, model)


def assert_as_transformers_loads(folder):
    stored = streamed(folder)
    theirs = dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    assert stored.tensors.keys() == theirs.keys() and stored.notes == []
    for name, lazy in stored.tensors.items():
        assert tuple(lazy.shape) == theirs[name].shape
        for first in (slice(None), slice(1, 3)):
            box = (first, *[slice(None)] * (len(lazy.shape) - 1))
            assert torch.equal(lazy[box], theirs[name][box]), name


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(file).items()}), file, {"format": "pt"})


def test_shards_of_a_tied_model(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_as_transformers_loads(tmp_path)


def test_gpt2s_files_lack_the_prefix_and_hold_masks(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=2, n_head=2, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    mask = {"h.0.attn.bias": torch.ones(1, 1, 16, 16)}
    rewrite(tmp_path, lambda stored: {k.removeprefix("transformer."): v for k, v in stored.items()} | mask)
    assert_as_transformers_loads(tmp_path)


def test_experts_stored_one_by_one_are_renamed_and_stacked(tmp_path):
    config = transformers.MixtralConfig(**TINY, num_local_experts=11)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.10.w1.weight" in load_file(tmp_path / "model.safetensors")
    assert_as_transformers_loads(tmp_path)


def test_pytorch_files_hold_a_tied_weight_twice(tmp_path):
    model = llama()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_as_transformers_loads(tmp_path)


def test_a_tied_weight_may_be_stored_under_its_second_name(tmp_path):
    llama().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda stored: {k.replace("model.embed_tokens", "lm_head"): v for k, v in stored.items()})
    assert_as_transformers_loads(tmp_path)


def test_only_a_head_may_be_missing(tmp_path):
    llama(tie_word_embeddings=False).model.save_pretrained(tmp_path)
    assert "no lm_head.weight, which starts at random" in streamed(tmp_path).notes[0]
    rewrite(tmp_path, lambda stored: {k.replace("layers.1.mlp.up", "layers.1.mlp.upp"): v for k, v in stored.items()})
    with pytest.raises(UsageError, match=r"no value for model.layers.1.mlp.up_proj.weight.*upp_proj"):
        streamed(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 32}, r"stored with shape \(.*24.*\), but config.json makes it \(.*32.*\)"),
        ({"tie_word_embeddings": True}, "stored values differ"),
        ({"model_type": "lama"}, "model_type 'lama'"),
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": None}, 'no "model_type"'),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    llama(tie_word_embeddings=False).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(UsageError, match=message):
        streamed(tmp_path)


def test_folders_that_are_not_models(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        find_model(str(tmp_path / "absent"))
    with pytest.raises(UsageError, match=r"holds no config\.json"):
        find_model(str(tmp_path))
    llama().config.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"holds no weights.*random weights, pass --model .*config\.json"):
        find_model(str(tmp_path))
    with pytest.raises(UsageError, match="--tokenizer takes"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(UsageError, match="not a whole safetensors file"):
        streamed(tmp_path)


def test_the_digest_follows_content(files, tmp_path):
    shutil.copytree(files / "model", tmp_path / "moved")
    digests = [
        weights_digest(at / "model.safetensors") for at in (files / "model", tmp_path / "moved", files / "sibling")
    ]
    assert digests[0] == digests[1] != digests[2]


def test_the_checksum_covers_every_element_however_the_files_are_divided(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "one")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="8KB")
    model.model.embed_tokens.weight.data[-1, -1] += 1e-3
    model.save_pretrained(tmp_path / "changed")
    one, sharded, changed = (
        weights_checksum(find_model(str(tmp_path / name))) for name in ("one", "sharded", "changed")
    )
    assert one == sharded != changed
