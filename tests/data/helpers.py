import json
import struct

import numpy as np

END = 256


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def write_megatron(prefix, documents, dtype="<u2", code=8):
    """`documents`: a list of sequences for each document."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = ((lengths.cumsum() - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    boundaries = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + boundaries.tobytes())
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return prefix


def stream(data):
    """All text tokens of a data set, in the order of its files."""
    return [t for source in data.sources for run in source.runs for t in np.fromfile(run.path, run.dtype).tolist()]


def byte_tokens(texts):
    return [token for text in texts for token in [*text.encode(), END]]


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]}


def conversations(batch, pad_id):
    """The (tokens, labels) of each conversation in a packed batch."""
    found = []
    for ids, labels, positions in zip(
        *(batch[k].tolist() for k in ("input_ids", "labels", "position_ids")), strict=True
    ):
        starts = [i for i, position in enumerate(positions) if position == 0]
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
            assert positions[start:stop] == list(range(stop - start))
            if set(ids[start:stop]) != {pad_id}:
                found.append((ids[start:stop], labels[start:stop]))
            else:
                assert set(labels[start:stop]) == {-100}
    return found
