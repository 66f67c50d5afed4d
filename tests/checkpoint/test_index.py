"""The index of a checkpoint, against PyTorch's own classes and against a search through every chunk."""

import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import metadata as theirs
from torch.distributed.checkpoint.filesystem import _StorageInfo

from gradloom.checkpoint import dcp, index, manifest, writer
from gradloom.checkpoint.index import Index, IndexEntry, StoredChunk
from gradloom.checkpoint.manifest import Manifest
from gradloom.core.boxes import Box, flat_boxes
from gradloom.core.errors import GradloomError
from tests.checkpoint.common import Net, assert_same, local_state, setup, train

seeded = settings(derandomize=True, deadline=None, max_examples=60)
numbers = st.integers(0, 300) | st.integers(2**31 - 2, 2**40)


@st.composite
def jobs(draw):
    """What each of a few ranks wrote."""
    ranks = [{} for _ in range(draw(st.integers(1, 4)))]
    for name in draw(st.lists(st.text("ab_é", min_size=1), min_size=1, max_size=5, unique=True)):
        dtype = draw(st.sampled_from([None, torch.float32, torch.bfloat16, torch.int8]))
        sizes = st.lists(st.integers(0, 5), max_size=4) | st.just([3, 2**32])
        entry = IndexEntry(("model", name), tuple(draw(sizes)) if dtype else (), dtype)
        total = Box.full(entry.shape).numel
        cuts = [0, *sorted(draw(st.integers(0, total)) for _ in ranks[1:]), total]
        for rank, written in enumerate(ranks):
            if (boxes := flat_boxes(entry.shape, cuts[rank], cuts[rank + 1])) or rank == 0:
                files = st.sampled_from([f"rank{rank}_0", f"rank{rank}_1"])
                written[entry] = [StoredChunk(box, draw(files), draw(numbers), draw(numbers)) for box in boxes]
    return ranks


def merged(ranks):
    known = {}
    return index.merge([Index.decode(Index.of(written).encode(), known) for written in ranks])


def listed(found):
    return {IndexEntry(key, stored.shape, stored.dtype): stored.chunks for key, stored in found.items()}


def joined(ranks):
    return {entry: [chunk for written in ranks for chunk in written.get(entry, ())] for entry in ranks[0]}


@seeded
@given(jobs())
def test_both_files_hold_every_ranks_chunks(ranks):
    whole = merged(ranks)
    assert listed(Index.decode(whole.encode())) == listed(dcp.decode(b"".join(dcp.encode(whole)))) == joined(ranks)


def as_objects(chunks):
    described, places = {}, {}
    for entry, found in chunks.items():
        name = ".".join(entry.key)
        boxes = [theirs.ChunkStorageMetadata(*map(torch.Size, chunk.box)) for chunk in found]
        tensor = theirs.TensorStorageMetadata(theirs.TensorProperties(entry.dtype), torch.Size(entry.shape), boxes)
        described[name] = tensor if entry.dtype else theirs.BytesStorageMetadata()
        for at, chunk in enumerate(found):
            where = theirs.MetadataIndex(name, chunk.box.offset, at) if entry.dtype else theirs.MetadataIndex(name)
            places[where] = _StorageInfo(*chunk[1:])
    keys = {".".join(entry.key): entry.key for entry in chunks}
    return theirs.Metadata(described, planner_data=keys, storage_data=places, version="1.0.0")


@seeded
@given(jobs())
def test_pytorchs_index_unpickles_to_what_its_own_classes_give(ranks):
    ours, expected = pickle.loads(b"".join(dcp.encode(merged(ranks)))), as_objects(joined(ranks))
    assert ours == expected and repr(ours) == repr(expected)


def test_pytorchs_index_with_more_names_and_files_than_a_byte_counts():
    chunks = {
        IndexEntry(("model", str(n)), (2,), torch.float32): [StoredChunk(Box((0,), (2,)), f"rank{n}", n, 9)]
        for n in range(600)
    }
    assert pickle.loads(b"".join(dcp.encode(Index.of(chunks)))) == as_objects(chunks)


@seeded
@given(jobs(), st.data())
def test_the_chunks_found_for_boxes_are_those_that_overlap(ranks, data):
    for stored in merged(ranks).values():
        places = st.integers(0, Box.full(stored.shape).numel)
        boxes = flat_boxes(stored.shape, *sorted([data.draw(places), data.draw(places)]))
        expected = [chunk for chunk in stored.chunks if any(box.overlap(chunk.box).numel for box in boxes)]
        assert stored.overlapping(boxes) == expected


def test_ranks_that_leave_a_gap_or_disagree_are_refused():
    entry, half = IndexEntry(("model", "w"), (4,), torch.float32), [StoredChunk(Box((0,), (2,)), "a", 0, 1)]
    with pytest.raises(GradloomError, match=r"hold 2 elements of model\.w, which has 4"):
        merged([{entry: half}, {}])
    with pytest.raises(GradloomError, match=r"disagree about model\.w"):
        merged([{entry: half}, {entry._replace(dtype=torch.bfloat16): half}])


def test_a_report_that_reads_back_changed_fails_the_save(tmp_path):
    writer.report_file(tmp_path, 1).write_bytes(b"torn")
    with pytest.raises(GradloomError, match="doesn't read back"):
        writer.collect(tmp_path, 2, checksum=1)


@pytest.mark.parametrize("ours", ["absent", "newer"])
def test_a_checkpoint_loads_by_pytorchs_index_alone(tmp_path, monkeypatch, ours):
    engine, optimizer = setup()
    train(engine, optimizer, [0])
    with monkeypatch.context() as later:
        later.setattr(index, "VERSION", 2)
        engine.save(tmp_path, optimizer)
    if ours == "absent":
        old = Manifest.read(tmp_path)
        (tmp_path / "index.bin").unlink()
        files = {name: line for name, line in old.files.items() if name != "index.bin"}
        (tmp_path / manifest.MANIFEST).write_bytes(replace(old, files=files).encode())
    other, its = setup(Net(seed=1))
    other.load(tmp_path, its)
    assert_same(local_state(other, its), local_state(engine, optimizer))
