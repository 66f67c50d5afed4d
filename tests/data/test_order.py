import pickle
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradloom.data import fingerprint_changes
from gradloom.data.order import Blend, permute, shuffle_key
from gradloom.data.samples import best_fit
from tests.data.helpers import byte_tokens, write_jsonl, write_megatron


@settings(deadline=None, max_examples=30)
@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(i, size, key) for i in range(size)) == list(range(size))


def test_permute_is_uniform_and_needs_no_table():
    orders = Counter(tuple(permute(i, 3, shuffle_key(seed)) for i in range(3)) for seed in range(600))
    assert len(orders) == 6 and all(60 < count < 140 for count in orders.values())
    size = 5 * 10**12
    places = np.array([permute(i, size, shuffle_key(0)) for i in range(2000)]) / size
    assert np.histogram(places, 10, (0, 1))[0].min() > 150
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.08


@settings(deadline=None, max_examples=30)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=9))
def test_a_blend_takes_each_source_in_order_and_in_proportion(weights):
    blend, taken = Blend([Fraction(weight, 7) for weight in weights]), [0] * len(weights)
    for index in range(2 * sum(weights)):
        source, before = blend.locate(index)
        assert before == taken[source]
        taken[source] += 1
        assert abs(taken[source] - (index + 1) * weights[source] / sum(weights)) <= 2
    assert taken == [2 * weight for weight in weights]


@settings(deadline=None, max_examples=30)
@given(st.lists(st.integers(1, 20)))
def test_packing_places_everything_once_and_leaves_no_two_rows_that_would_merge(lengths):
    rows = best_fit(lengths, 20)
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[item] for item in row) for row in rows)
    assert all(size <= 20 for size in sizes) and (len(sizes) < 2 or sizes[0] + sizes[1] > 20)


def counting(tmp_path, name, start, samples):
    """Sample n of this data set is four times the token `start + n`."""
    return write_megatron(tmp_path / name, [[[start + n] * 4] for n in range(samples)])


def firsts(batch):
    return batch["input_ids"][:, 0].tolist()


def test_each_epoch_has_every_sample_once_in_a_new_order(load, tmp_path):
    files = counting(tmp_path, "a", 0, 30), counting(tmp_path, "b", 30, 20)
    data = load(*files, seq_len=4)
    epochs = [firsts(data.batch(range(50 * n, 50 * (n + 1)))) for n in (0, 1, 10**12)]
    assert data.samples_per_epoch == 50 and all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert (
        len({tuple(epoch) for epoch in [*epochs, range(50), firsts(load(*files, seq_len=4, seed=1).batch(range(50)))]})
        == 5
    )


def test_a_sample_depends_only_on_its_number(load, tmp_path):
    prefix = counting(tmp_path, "a", 0, 50)
    data = load(prefix, seq_len=4)
    whole = data.batch(range(120))["input_ids"]
    assert whole.dtype == torch.int64 and whole.shape == (120, 4)
    for other in (pickle.loads(pickle.dumps(data)), load(prefix, seq_len=4)):
        parts = [other.batch(range(start, start + 8))["input_ids"] for start in reversed(range(0, 120, 8))]
        assert torch.equal(torch.cat(parts[::-1]), whole)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_order_is_that_of_the_fingerprints_version(load, tmp_path, version):
    """Checkpoints rely on it. If it must change, raise `fingerprint.VERSION`."""
    data = load(
        f"{counting(tmp_path, 'a', 0, 50)}:3", f"{counting(tmp_path, 'b', 100, 5)}:1", seq_len=4, version=version
    )
    assert (data.fingerprint["version"], firsts(data.batch(range(8)))) == (version, [21, 1, 102, 16, 17, 24, 101, 43])


@pytest.mark.parametrize("form", ["{a}:0.25 {b}:0.75", "1 {a} 3 {b}"])
def test_weights_set_the_shares_and_nothing_repeats_early(load, tmp_path, form):
    words = form.format(a=counting(tmp_path, "a", 0, 100), b=counting(tmp_path, "b", 100, 10)).split()
    seen = firsts(load(*words, seq_len=4).batch(range(400)))
    a, b = [n for n in seen if n < 100], [n for n in seen if n >= 100]
    assert sorted(a) == list(range(100))
    assert len(b) == 300 and all(sorted(b[i : i + 10]) == list(range(100, 110)) for i in range(0, 300, 10))


def test_a_held_out_fraction_is_never_trained_on_and_ignores_the_seed(load, tmp_path):
    prefix = counting(tmp_path, "a", 0, 50)
    data = load(prefix, seq_len=4, eval_fraction=0.2)
    held = firsts(data.eval_batch(range(data.eval_samples)))
    assert len(held) == 10 and sorted({*firsts(data.batch(range(200)))} ^ {*held}) == list(range(50))
    assert firsts(load(prefix, seq_len=4, eval_fraction=0.2, seed=5).eval_batch(range(10))) == held


def test_held_out_files_are_scored_to_their_end_and_padded_with_nothing(load, tmp_path):
    text = "0123456789abcdefghi"
    data = load(counting(tmp_path, "a", 0, 50), eval_data=write_jsonl(tmp_path / "e.jsonl", [{"text": text}]))
    labels = data.eval_batch(range(5))["labels"]
    assert data.eval_samples == 3 and labels.shape == (5, 8)
    assert sorted(labels[labels != -100].tolist()) == [t for i, t in enumerate(byte_tokens([text])) if i % 8]


def test_a_fingerprint_names_what_changed(load, tmp_path, trained):
    a, b, c = (write_jsonl(tmp_path / f"{n}.jsonl", [{"text": f"{n} word " * 20}] * 2) for n in "abc")
    saved = load(a, b).fingerprint

    def changes(*data, **settings):
        return " ".join(fingerprint_changes(saved, load(*data, **settings).fingerprint))

    moved = tmp_path / "moved.jsonl"
    moved.write_bytes(a.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert changes(moved, b, eval_data=c, pack=False) == ""
    assert changes(a, b, seed=3, seq_len=9) == "--seq-len was 8 and is now 9. --seed was 0 and is now 3."
    assert changes(a, c) == f"Added data: {c}. Removed data: {b}."
    assert "another order" in changes(b, a)
    assert "The tokenizer has changed" in changes(a, b, tokenizer=trained["gpt2"])
    write_jsonl(b, [{"text": "other words " * 20}])
    assert changes(a, b) == f"Changed data: {b}."
    saved = load(f"{a}:1", f"{b}:1").fingerprint
    assert changes(f"{a}:2", f"{b}:2") == ""
    assert f"{a} was 1/2 of the blend and is now 3/4." in changes(f"{a}:3", f"{b}:1")
