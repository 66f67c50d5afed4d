import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from gradloom.core.errors import UsageError
from tests.data.helpers import CHATML, EACH, PROMPT, chat, conversations, shown, write_jsonl

TWO_TURNS = chat("Say hi", "hi", "hi", "Say hi")
SCORED = "<user\nSay hi>\n<assistant\n«hi>»\n<user\nhi>\n<assistant\n«Say hi>»\n"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, [SCORED]),
        # Without a generation prompt, the model has to write the header too.
        (EACH + CHATML, [SCORED.replace("<assistant\n«", "«<assistant\n")]),
        (
            EACH + CHATML + PROMPT + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
            [SCORED[:-2] + "\n<|endoftext|>»"],
        ),
        (
            EACH + "{{ '[Q]' + m.content + '[A]' if m.role == 'user' else m.content + eos_token }}{% endfor %}",
            ["[Q]Say hi[A]«hi<|endoftext|>»[Q]hi[A]«Say hi<|endoftext|>»"],
        ),
        (  # Generation marks that leave out the end of the turn would teach a model never to stop.
            EACH + "{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}" + PROMPT,
            [SCORED],
        ),
    ],
)
def test_only_the_assistants_tokens_are_scored(show, template, expected):
    assert show([TWO_TURNS], template) == expected


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(show):
    last_only = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('|')[-1])")
    assert show([chat("a", "hmm|b", "c", "well|d")], EACH + last_only + PROMPT) == [
        "<user\na>\n<assistant\nb>\n<user\nc>\n<assistant\n«well|d>»\n",
        "<user\na>\n<assistant\n«hmm|b>»\n",
    ]


ONE = "<user\nQ>\n<assistant\n«A>»\n"
Q, A = chat("Q", "A")["messages"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, ONE),
        ({"Instruction": "Q", "input": "", "Output": "A"}, ONE),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE),
        ([Q, A], ONE),
        ({"messages": [{"role": " User", "content": [{"type": "text", "text": "Q"}]}, A], "text": "no"}, ONE),
        (chat("Q", "A", "unanswered"), ONE),
        ({"system": "S", **chat("Q", "A")}, "<system\nS>\n" + ONE),
        ({"messages": [A]}, "<assistant\n«A>»\n"),
        ({"messages": [Q, {**A, "weight": 0}, Q, A]}, "<user\nQ>\n<assistant\nA>\n" + ONE),
        ({"prompt": [Q, A, Q], "completion": [A]}, "<user\nQ>\n<assistant\nA>\n" + ONE),
    ],
)
def test_the_usual_shapes_of_a_conversation(show, record, expected):
    assert show([record]) == [expected]


def test_conversations_in_tables(load, tmp_path, tokenizer):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat("Q", "A")]), tmp_path / "a.parquet")
    with (tmp_path / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps([Q, A])]])
    (tmp_path / "c.csv").write_text("Prompt;Completion\nQ;A\n")
    assert shown(load(tmp_path, seq_len=64), tokenizer) == [ONE] * 3


def test_tool_calls_are_scored_and_tool_results_are_not(show):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}]}
    record = {"messages": [Q, call, {"role": "tool", "content": "2"}, A], "tools": [{"name": "f"}]}
    body = "(m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content)"
    template = "{{ tools[0].name if tools }}" + EACH + CHATML.replace("m.content", body) + PROMPT
    assert show([record], template) == ['f<user\nQ>\n<assistant\n«{"x": 1}>»\n<tool\n2>\n<assistant\n«A>»\n']
    with pytest.raises(UsageError, match="line 1: message 2 has tool calls"):
        show([record])


def test_a_templates_own_error_is_reported_with_the_line(show):
    template = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + EACH + CHATML + PROMPT
    with pytest.raises(UsageError, match=r"line 2: the chat template refuses the conversation: No system role"):
        show([chat("Q", "A"), {"system": "S", **chat("Q", "A")}], template)


def test_without_a_template_pairs_are_joined_and_conversations_refused(load, tmp_path, trained):
    tokenizer = trained["llama"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "The value is", "completion": " an object"}])
    data = load(path, tokenizer=tokenizer, seq_len=32)
    ((ids, labels),) = conversations(data.batch([0]), data.pad_id)
    prompt = len(tokenizer.encode("The value is"))
    assert ids == [*tokenizer.encode("The value is an object"), 2] and labels == [-100] * prompt + ids[prompt:]
    with pytest.raises(UsageError, match="--chat-template"):
        load(write_jsonl(path, [chat("Q", "A")]), tokenizer=tokenizer)


def test_truncated_and_dropped_conversations_are_counted(load, tmp_path, tokenizer):
    records = [
        chat("Q", "A"),
        chat("Q", "0123456789"),
        chat("Q" * 40, "A"),
        chat("Q" * 5, "A"),
        chat("Q"),
        chat("Q", ""),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    data = load(path, seq_len=24)
    assert shown(data, tokenizer) == ["<user\nQ>\n<assistant\n«0123»", ONE]
    assert data.summary()[1:] == [
        "  1 conversation cut to --seq-len 24.",
        "  2 conversations dropped, with no answer in the first 24 tokens.",
        "  2 conversations dropped, with no answer from the assistant.",
    ]
    with pytest.raises(UsageError, match="Raise --seq-len"):
        load(path, seq_len=16)


def test_every_conversation_is_in_one_split_once(load, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("gradloom.data.samples._PACK_AMONG", 32)
    records = [chat(f"{n}", "x" * (n % 40 + 1)) for n in range(100)]
    data = load(write_jsonl(tmp_path / "a.jsonl", records), seq_len=200, eval_fraction=0.1)
    train = conversations(data.batch(range(data.samples_per_epoch)), data.pad_id)
    held = conversations(data.eval_batch(range(data.eval_samples + 2)), data.pad_id)
    expected = [tokenizer.apply_chat_template(record["messages"], return_dict=False) for record in records]
    assert len(held) == 10 and sorted(ids for ids, _ in train + held) == sorted(expected)
    assert data.stats["train"][0]["padding"] < 0.15


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("pack", [True, False])
def test_the_packed_gradient_is_that_of_each_conversation_alone(load, tmp_path, tokenizer, family, pack):
    import transformers

    from gradloom import causal_lm_loss

    torch.manual_seed(0)
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, **sizes, intermediate_size=64, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    pairs = [(f"What is {n} + {n}?", f"It is {2 * n}" + "!" * n) for n in range(7)]
    for question, answer in pairs:
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        reply = tokenizer.encode(f"{answer}<|im_end|>")
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="sum").backward()
    plain = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()

    data = load(write_jsonl(tmp_path / "a.jsonl", [chat(*pair) for pair in pairs]), seq_len=160, pack=pack)
    assert data.samples_per_epoch == (3 if pack else 7)
    loss, count, _ = causal_lm_loss(model, data.batch(range(data.samples_per_epoch)))
    loss.backward()
    assert count == sum(len(answer) + 1 for _, answer in pairs)
    whole = torch.cat([gradient.flatten() for gradient in plain.values()]).norm()
    for name, parameter in model.named_parameters():
        assert (parameter.grad - plain[name]).norm() <= 1e-5 * plain[name].norm() + 1e-7 * whole, name


@pytest.mark.slow
def test_smollm2s_template(load, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    data = load(write_jsonl(tmp_path / "a.jsonl", [TWO_TURNS]), tokenizer=tokenizer, seq_len=128)
    system = "<system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face>\n"
    assert shown(data, tokenizer) == [system + SCORED]
    ((ids, _),) = conversations(data.batch([0]), data.pad_id)
    assert ids == tokenizer.apply_chat_template(TWO_TURNS["messages"], return_dict=False)
