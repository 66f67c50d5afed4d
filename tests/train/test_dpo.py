"""`--loss dpo` against TRL's DPOTrainer."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from gradloom.cli.main import main
from gradloom.data import DataConfig, byte_tokenizer, prepare
from gradloom.testing import assert_gradients_equal
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.hf.trainers import launched
from tests.recurrent.families import build
from tests.tiny import tiny
from tests.train.support import column, log, refused, weights

WORDS = ["loom", "warp and weft", "a shuttle", "thread", "cloth", "the spindle", "yarn", "wool", "a bobbin", "dye"]
ADAM = {"adam_beta1": 0.9, "adam_beta2": 0.95, "weight_decay": 0.0}
RUN = {"loss": "dpo", "seq_len": 64, "schedule": "constant", "warmup_steps": 0, "adam_eps": 0.05, "beta": 0.3} | ADAM


def _user(text):
    return {"role": "user", "content": text}


def _assistant(text):
    return {"role": "assistant", "content": text}


def _pairs(chat=True):
    rows = [(f"{WORDS[i]}?", WORDS[(3 * i + 1) % 10], WORDS[(3 * i + 2) % 10]) for i in range(8)]
    if chat:
        rows = [([_user(prompt)], [_assistant(good)], [_assistant(bad)]) for prompt, good, bad in rows]
    return [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]


def _write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return (str(path),)


@cache
def _by_trl(files, chat):
    """Two epochs, of which each step has the pairs that gradloom's has."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    from gradloom.data.order import permute, shuffle_key

    rows = [_pairs(chat)[permute(at, 8, shuffle_key(0, 0, epoch))] for epoch in range(2) for at in range(8)]
    settings = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "adam_epsilon": 0.05, "beta": 0.3} | ADAM
    with launched():
        args = trl.DPOConfig(
            str(files / "trl"),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(files / "model")
        trainer = trl.DPOTrainer(
            model, args=args, train_dataset=Dataset.from_list(rows), processing_class=byte_tokenizer()
        )
        trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line], model.state_dict()


@pytest.mark.parametrize(
    ("chat", "layout"),
    [
        (True, {}),
        (False, {"nproc": 2, "zero": 3, "micro_batch_size": 1}),
        (True, {"nproc": 2, "tp": 2}),
        (True, {"nproc": 2, "pp": 2}),
        (True, {"nproc": 2, "cp": 2}),
    ],
    ids=str,
)
@pytest.mark.tiers(thorough=1)
def test_every_step_equals_trls(settings, files, tmp_path, chat, layout):
    lines, expected = _by_trl(files, chat)
    config = settings(data=_write(tmp_path / "pairs.jsonl", _pairs(chat)), **RUN, **layout)
    train(config)
    names = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
    for ours, theirs in names.items():
        assert column(config, ours) == pytest.approx([line[theirs] for line in lines], rel=1e-4, abs=2e-5)
    assert column(config, "accuracy")[1:] == [line["rewards/accuracies"] for line in lines[1:]]
    found = weights(config)
    assert_gradients_equal(found, {name: expected[name] for name in found})


def _answer_logprobs(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return -F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)


def _plain_run(config):
    """Each step's loss, margin and gradient norm, in plain PyTorch with a second model."""
    data = prepare_job(config).data
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(config.model) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, (0.9, 0.95), config.adam_eps, weight_decay=0.0)
    for step in range(config.steps):
        batch = data.batch(range(4 * step, 4 * step + 4))
        rewards = config.beta * (_answer_logprobs(model, batch) - _answer_logprobs(reference, batch).detach())
        margins = torch.sub(*rewards.chunk(2))
        loss = -F.logsigmoid(margins).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad)
        yield {"loss": loss.item(), "margin": margins.mean().item(), "grad_norm": norm.item()}
        optimizer.step()
        optimizer.zero_grad()


_ON_A_GPU = {"device": "cuda", "compile": False, "tune": False, "micro_batch_size": 2}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        pytest.param({}, 1e-4, id="cpu"),
        pytest.param({"dtype": "bf16"}, 0.03, id="cpu-bf16"),
        pytest.param(_ON_A_GPU | {"dtype": "fp32"}, 1e-4, id="fp32", marks=pytest.mark.gpu),
        pytest.param(_ON_A_GPU | {"cuda_graph": True, "kernels": True}, 0.03, id="graph", marks=pytest.mark.gpu),
        pytest.param({"device": "cuda"}, 0.03, id="defaults", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.tiers(thorough=["fp32", "graph"])
def test_every_step_equals_plain_pytorchs(settings, tmp_path, options, tolerance):
    config = settings(data=_write(tmp_path / "pairs.jsonl", _pairs()), steps=8, **RUN, **options)
    assert train(config) == 0
    expected = list(_plain_run(config))
    assert max(step["margin"] for step in expected) > 0.2, "the margins must stand well clear of the tolerance"
    for name in expected[0]:
        assert column(config, name) == pytest.approx([step[name] for step in expected], rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(
    "more", [{}, {"nproc": 2, "zero": 3, "lora_rank": 2, "quantize": "nf4"}, {"nproc": 2, "pp": 2}], ids=str
)
@pytest.mark.tiers(quick=1, thorough=0)
def test_a_run_resumes_with_its_reference_and_eval_agrees(settings, files, tmp_path, more, capsys):
    held_out = _write(tmp_path / "held.jsonl", _pairs(chat=False)[:3])
    options = RUN | {"data": _write(tmp_path / "pairs.jsonl", _pairs()), "eval_data": held_out, "save_interval": 2}
    config = settings(**options, **more)
    train(config)
    losses = column(config, "loss")
    margin = column(config, "eval_margin")[-1]
    assert losses[0] == pytest.approx(0.693147, abs=1e-5) and losses[-1] < losses[0]
    assert column(config, "initial_eval_margin")[0] == pytest.approx(0, abs=1e-5)
    shutil.rmtree(Path(config.out, "checkpoints/step_0000004"))
    train(config)
    assert column(config, "loss") == losses and log(config).count("Computing the reference") == 1
    command = ["eval", "--loss", "dpo", "--beta", "0.3", "--data", *held_out, "--nproc", "1", "--seq-len", "64"]
    command += [
        "--model",
        f"{config.out}/model",
        "--cache-dir",
        config.cache_dir,
        "--json",
        str(tmp_path / "eval.json"),
    ]
    for reference in ([], ["--reference", config.model]):
        assert main([*command, *reference]) == 0
        assert json.loads((tmp_path / "eval.json").read_text())["margin"] == pytest.approx(margin, abs=2e-5)
    assert "over 3 pairs" in capsys.readouterr().out


@pytest.mark.slow
def test_a_resume_keeps_the_reference_under_another_layout_but_not_for_other_data(settings, tmp_path):
    held_out = _write(tmp_path / "held.jsonl", _pairs(chat=False)[:3])
    options = RUN | {"data": _write(tmp_path / "pairs.jsonl", _pairs()), "eval_data": held_out, "save_interval": 2}
    config = settings(**options)
    train(config)
    losses = column(config, "loss")
    shutil.rmtree(Path(config.out, "checkpoints/step_0000004"))
    other = _write(tmp_path / "other.jsonl", _pairs(chat=False))
    with refused("held-out data"):
        train(settings(**options | {"eval_data": other}))
    assert len(column(config, "loss")) != 3, "no step may be trained and then lost"
    train(settings(**options, nproc=2, tp=2))
    assert column(config, "loss") == pytest.approx(losses, rel=1e-5)
    train(settings(**options | {"data": other, "steps": 5}, continue_from=config.out))
    assert column(config, "loss")[4] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "--tp 2"),
        ("llama", "--pp 2"),
        ("llama", "--zero 3 --lora-rank 2 --quantize nf4"),
        ("qwen3_moe", "--ep 2"),
        ("qwen3_next", "--zero 3"),
    ],
)
def test_verify_compares_the_gradients_of_dpo(files, tmp_path, family, flags):
    model = files / "model"
    if family != "llama":
        model = tmp_path / "model"
        (tiny if family == "qwen3_moe" else build)(family, vocab_size=260).save_pretrained(model)
        byte_tokenizer().save_pretrained(model)
    data = ["--data", *_write(tmp_path / "pairs.jsonl", _pairs()), "--cache-dir", str(tmp_path / "cache")]
    run = ["--loss", "dpo", "--nproc", "2", "--seq-len", "64", "--global-batch-size", "4", "--lr", "1e-3"]
    assert main(["verify", "--model", str(model), *data, *run, *flags.split()]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"ep": 2}, {"zero": 3, "lora_rank": 2, "quantize": "nf4"}], ids=str)
def test_a_hybrid_moe_starts_equal_to_its_reference(settings, tmp_path, layout):
    build("qwen3_next", vocab_size=260).float().save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    data = {"data": _write(tmp_path / "a.jsonl", _pairs()[:5]), "eval_data": _write(tmp_path / "b.jsonl", _pairs()[7:])}
    config = settings(model=str(tmp_path / "model"), nproc=2, steps=2, **data, **RUN, **layout)
    train(config)
    assert column(config, "margin")[0] == pytest.approx(0, abs=1e-4)
    assert column(config, "initial_eval_margin")[0] == pytest.approx(0, abs=1e-4)
    assert column(config, "eval_margin")[-1] != column(config, "initial_eval_margin")[0]


def _read(folder, rows, seq_len=128):
    config = DataConfig(data=_write(folder / "data.jsonl", rows), loss="dpo", cache_dir=str(folder / "cache"))
    data = prepare(config, byte_tokenizer(), seq_len=seq_len, progress=False)
    batch = data.batch([0])
    rows = zip(batch["input_ids"], batch["labels"] != -100, batch["attention_mask"].bool(), strict=True)
    decode = byte_tokenizer().decode
    return [(decode(ids[real & ~scored]), decode(ids[scored])) for ids, scored, real in rows], data


_EARLIER = [_user("a"), _assistant("b")]
_GPT = {"chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}}
_WHOLE = {"chosen": [*_EARLIER, _user("q"), _assistant("yes")], "rejected": [*_EARLIER, _user("q"), _assistant("no")]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [*_EARLIER, _user("q")], "chosen": [_assistant("yes")], "rejected": [_assistant("no")]},
        _WHOLE,
        _WHOLE | {"prompt": "q"},
        {
            "conversations": [
                {"from": who, "value": text} for who, text in zip(("human", "gpt", "human"), "abq", strict=True)
            ]
        }
        | _GPT,
        {"instruction": "q", "input": "", "history": [["a", "b"]], "chosen": "yes", "rejected": "no"},
    ],
)
def test_the_chat_formats_of_trl_and_llama_factory_give_the_same_pair(record, tmp_path):
    prompt = byte_tokenizer().apply_chat_template([*_EARLIER, _user("q")], add_generation_prompt=True, tokenize=False)
    assert _read(tmp_path, [record])[0] == [(prompt, "yes<|im_end|>\n"), (prompt, "no<|im_end|>\n")]


def test_plain_texts_are_joined_as_they_are(tmp_path):
    expected = [("It is", " blue<|endoftext|>"), ("It is", " green<|endoftext|>")]
    assert _read(tmp_path, [{"prompt": "It is", "chosen": " blue", "rejected": " green"}])[0] == expected
    assert _read(tmp_path, [{"chosen": "It is blue", "rejected": "It is green"}])[0] == expected


def test_a_pair_is_dropped_whole_and_other_records_are_refused(tmp_path):
    good = {"prompt": "q", "chosen": "a", "rejected": "b"}
    sides, data = _read(tmp_path, [good | {"prompt": "q" * 30}, good | {"rejected": ""}, good], seq_len=16)
    assert data.samples_per_epoch == 1 and sides[1][1].startswith("b")
    assert (data.stats["train"][0]["dropped"], data.stats["train"][0]["unanswered"]) == (1, 1)
    for record, message in [
        ({"text": "a"}, "needs the fields 'chosen' and 'rejected'"),
        ({"chosen": "a", "rejected": "b"}, "no field 'prompt'"),
        (good | {"images": ["a.png"]}, "reads only text"),
        (good | {"chosen": [_assistant("a")]}, "the other has messages"),
    ]:
        with refused(message):
            _read(tmp_path, [record])
