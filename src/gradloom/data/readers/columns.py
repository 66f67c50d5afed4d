"""Parquet and Arrow, as the records that were written to them.

A column has one type, so every object in it gets the fields of all the others, as nulls. Those are removed again.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

from gradloom.core.errors import UsageError
from gradloom.data.limits import BadRecord
from gradloom.data.readers.json_records import parse_json
from gradloom.data.records import Fields

_BATCH_ROWS = 256
_BATCH_BYTES = 8 << 20
_NOT_LOADED = object()  # Stands for the value of a column that is not read, so that the summary can list it.


class StructFields(dict[str, Any]):
    """An object that was stored as a struct, and so may differ from the one that was written."""


def read_columns(raw: BinaryIO, name: str, fields: Fields, is_parquet: bool) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        if is_parquet:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
        else:
            schema, batches = _open_arrow(raw)
        if not (columns := fields.wanted(schema.names)):
            raise UsageError(f"{name}: {fields.describe_missing(schema.names)}")
        yield from enumerate(_records(_parquet_batches(table, columns) if is_parquet else batches, schema, columns), 1)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UsageError(f"{name} is not a whole {kind} file ({error}). Copy or download it again.") from None


def _parquet_batches(table: Any, columns: list[str]) -> Iterator[Any]:
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        read = partial(table.iter_batches, row_groups=[number], columns=columns, use_threads=False)
        # A value that repeats is stored once, so a row can be far larger than its share of the file.
        first = max((batch.nbytes for batch in islice(read(1), 1)), default=0)
        yield from read(_batch_rows(max(first, group.total_byte_size // max(group.num_rows, 1))))


def _open_arrow(raw: BinaryIO) -> tuple[Any, Iterable[Any]]:
    """Returns the schema and the record batches of a Feather file, or of a stream such as `datasets` writes."""
    from pyarrow import ipc

    is_feather = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = ipc.open_file(raw) if is_feather else ipc.open_stream(raw)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader


def _batch_rows(row_bytes: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(row_bytes, 1)))


def _records(batches: Iterable[Any], schema: Any, columns: list[str]) -> Iterator[Any]:
    restorers = {field.name: _restorer(field.type, False) for field in schema if field.name in columns}
    others = {name: _NOT_LOADED for name in schema.names if name not in columns}
    for batch in batches:
        batch = batch.select([index for index, name in enumerate(batch.schema.names) if name in columns])
        step = _batch_rows(batch.nbytes // max(batch.num_rows, 1))
        for row in (row for at in range(0, batch.num_rows, step) for row in batch.slice(at, step).to_pylist()):
            try:
                yield {name: restorers[name](value) for name, value in row.items()} | others
            except BadRecord as error:
                yield error


def _restorer(kind: Any, in_list: bool) -> Callable[[Any], Any]:
    """A function that undoes, for values of one Arrow type, what storing them did.

    Outside lists, nulls stay: a null that --text-field points at is an empty record, and not a missing field.
    """
    from pyarrow import types

    if types.is_struct(kind):
        parts = {field.name: _restorer(field.type, in_list) for field in kind}
        return lambda value: (
            value
            and StructFields(
                (name, parts[name](item)) for name, item in value.items() if item is not None or not in_list
            )
        )
    if types.is_map(kind):
        restore = _restorer(kind.item_type, in_list)
        return lambda value: None if value is None else {key: restore(item) for key, item in value}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        restore = _restorer(kind.value_type, True)
        return lambda value: value and [restore(item) for item in value]
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: parse_json(value) if value else None
    return lambda value: value
