"""Multi-token prediction on models that no engine has changed."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from gradloom import GradloomError, UsageError, add_mtp, causal_lm_loss
from tests.loss.common import Watch, rows_of_logits, with_logits, with_mtp
from tests.tiny import assert_same, mtp_loss, mtp_sums, packed, padded, text, tiny


def save(model, folder, **metadata):
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name.startswith("mtp.")}
    save_file(tensors, folder / "mtp.safetensors", metadata=metadata)


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_equals_the_plain_implementation(depth, tied, chunked):
    model = with_mtp(depth=depth, factor=0.7, tie_word_embeddings=tied)
    loss_fn = partial(causal_lm_loss, chunked=chunked, chunk_tokens=7)
    assert_same(model, loss_fn, partial(mtp_loss, factor=0.7), text(), padded(), packed(), text(length=2))


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize(
    ("kind", "transform"),
    [("gpt2", lambda x: x), ("granite", lambda x: x / 3), ("gemma2", lambda x: 2 * torch.tanh(x / 2))],
)
def test_the_depths_logits_are_treated_like_the_models(kind, transform, chunked):
    assert_same(
        with_mtp(kind), partial(causal_lm_loss, chunked=chunked), partial(mtp_loss, transform=transform), packed()
    )


def test_a_hooked_head_serves_every_depth():
    model = with_mtp()
    model.lm_head.register_forward_hook(lambda _, args, output: output.sin())
    assert_same(model, causal_lm_loss, mtp_loss, text())


@pytest.mark.parametrize("change", [torch.sin, lambda x: (x.mul_(2), x)[1]])
def test_logits_that_cannot_be_followed_are_refused(change):
    with pytest.raises(GradloomError, match="scale and soft-cap"):
        causal_lm_loss(with_logits(with_mtp(), change), text())


def test_metrics():
    model = with_mtp()
    _, count, metrics = causal_lm_loss(model, packed())
    sums, counts = mtp_sums(model, packed())
    assert list(metrics) == ["lm_loss", "mtp_1_loss", "mtp_2_loss"]
    assert [int(scored) for _, scored in metrics.values()] == counts == [11, 7, 6]
    assert count == 11
    torch.testing.assert_close([total for total, _ in metrics.values()], sums)


def test_every_depth_is_chunked_without_a_host_read():
    assert rows_of_logits(with_mtp(), text()) == 4
    model = with_mtp()
    with Watch() as watch:
        causal_lm_loss(model, packed())[0].backward()
    assert "_local_scalar_dense" not in watch.operators


def test_the_models_forward_does_not_change():
    assert torch.equal(with_mtp()(**text()).logits, tiny()(**text()).logits)


def test_the_depths_train_beside_lora():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    mtp = add_mtp(model)
    assert_same(model, causal_lm_loss, lambda m, batch: mtp_loss(m.get_base_model(), batch), text())
    assert all(param.grad is not None for param in mtp.parameters())


@pytest.mark.parametrize("meta", [False, True])
def test_weights_beside_a_model_are_picked_up(tmp_path, meta):
    first, second = with_mtp(), tiny(seed=1).to("meta" if meta else "cpu")
    save(first, tmp_path)
    torch.testing.assert_close(
        add_mtp(second, 2, weights=tmp_path).state_dict(), first.mtp.state_dict(), rtol=0, atol=0
    )


def test_a_folder_without_the_file_gives_fresh_weights(tmp_path):
    assert all(param.is_meta for param in add_mtp(tiny().to("meta"), weights=tmp_path).parameters())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder: save(with_mtp(depth=2), folder), "holds 2 MTP depths, but 1"),
        (lambda folder: save(with_mtp(depth=1, intermediate_size=8), folder), r"down_proj.weight is \(16, 8\)"),
        (lambda folder: save(with_mtp(depth=1), folder, gradloom_mtp="2"), "format 2"),
        (lambda folder: (folder / "mtp.safetensors").write_bytes(b"torn"), "Can't read"),
        (lambda folder: folder.rmdir(), "don't exist"),
    ],
)
def test_bad_weights_leave_the_model_alone(tmp_path, write, message):
    write(tmp_path)
    model = tiny()
    with pytest.raises(UsageError, match=message):
        add_mtp(model, weights=tmp_path)
    assert not hasattr(model, "mtp")


def test_bad_arguments():
    for arguments in ({"num_layers": 0}, {"loss_scaling_factor": -1}, {"loss_scaling_factor": float("nan")}):
        with pytest.raises(UsageError, match=next(iter(arguments))):
            add_mtp(tiny(), **arguments)
    with pytest.raises(UsageError, match="once"):
        add_mtp(with_mtp())
    with pytest.raises(UsageError, match="extend Linear"):
        add_mtp(torch.nn.Linear(2, 2))
