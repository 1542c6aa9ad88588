"""The table of edge values. `input` writes them for one decoder, and `check` reads them back from one sink.

A row has an `id` and one other field. A decoder whose format cannot express a value leaves that row out.
"""

import base64
import importlib
import io
import json
import math
import sys
import tempfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal
from pathlib import Path

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
WIDE = Context(prec=100)

# Each field's type in Avro, in PostgreSQL and in Protobuf, and its values.
FIELDS = {
    "whole": ("long", "bigint", "int64", [0, -1, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "real": ("double", "float8", "double", [0.1, -0.0, 5e-324, 1.7976931348623157e308, 1e21, math.inf, -math.inf, math.nan]),
    "amount": (
        {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 9},
        "numeric(38, 9)",
        None,
        [Decimal(text) for text in ["0.000000001", "-0.100000000", "99999999999999999999999999999.999999999"]],
    ),
    "text": (
        "string",
        "text",
        "string",
        ["", " a ", "NULL", "\\N", "\\.", "a\tb\r\nc", "\"'\\", "é😀\u2028", "\ufeffa", "1e3", "2026-01-31", "a\0b"],
    ),
    "raw": ("bytes", "bytea", "bytes", [b"", b"\0", b"\xff\xfe\xfb", b"hello", b"\\x41"]),
    "flag": ("boolean", "boolean", "bool", [True, False]),
    "day": ({"type": "int", "logicalType": "date"}, "date", None, [date(1, 1, 1), date(1582, 10, 10), date(1969, 12, 31), date(9999, 12, 31)]),
    "clock": ({"type": "long", "logicalType": "time-micros"}, "time", None, [time(0), time(12, 0, 0, 1000), time(23, 59, 59, 999999)]),
    "instant": (
        {"type": "long", "logicalType": "timestamp-micros"},
        "timestamptz",
        "google.protobuf.Timestamp",
        [
            datetime(1, 1, 1, tzinfo=UTC),
            EPOCH - timedelta(microseconds=1),
            EPOCH - timedelta(milliseconds=1),
            datetime(2026, 3, 8, 2, 30, tzinfo=UTC),
            datetime(9999, 12, 31, 23, 59, 59, 999999, tzinfo=UTC),
        ],
    ),
}
ROWS = list(enumerate((name, value) for name, (*_, values) in FIELDS.items() for value in values))
AVRO = {
    "type": "record",
    "name": "Row",
    "fields": [{"name": "id", "type": "long"}]
    + [{"name": name, "type": ["null", avro], "default": None} for name, (avro, *_) in FIELDS.items()],
}
PROTO = (
    "syntax = 'proto3'; import 'google/protobuf/timestamp.proto'; message Row { int64 id = 1; "
    + " ".join(f"optional {kind} {name} = {number};" for number, (name, (_, _, kind, _)) in enumerate(FIELDS.items(), 2) if kind)
    + " }"
)


def is_rejected(sink, value):
    return sink == "postgres" and isinstance(value, str) and "\0" in value


def base64_of(value):
    return base64.b64encode(value).decode()


def as_json(value):
    """The JSON text that the manual gives for the value."""
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{json.dumps(value)}"'
    if isinstance(value, (date, time)):
        value = value.isoformat()
    return json.dumps(base64_of(value) if isinstance(value, bytes) else value)


def write_json(number, name, value):
    return f'{{"id":{number},"{name}":{as_json(value)}}}'.encode()


def write_avro(number, name, value):
    from fastavro import schemaless_writer

    buffer = io.BytesIO()
    schemaless_writer(buffer, AVRO, {"id": number, name: value})
    return buffer.getvalue()


def write_protobuf(number, name, value):
    if FIELDS[name][2] is None:
        return None
    if "row_pb2" not in sys.modules:
        from grpc_tools import protoc

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "row.proto").write_text(PROTO)
            built_in = Path(protoc.__file__).with_name("_proto")
            assert protoc.main(["", f"-I{folder}", f"-I{built_in}", f"--python_out={folder}", "row.proto"]) == 0
            sys.path.append(folder)
            importlib.import_module("row_pb2")
    return sys.modules["row_pb2"].Row(id=number, **{name: value}).SerializeToString()


def write_connect_json(number, name, value):
    def logical(stored, kind, count):
        return {"type": stored, "name": f"org.apache.kafka.connect.data.{kind}"}, str(count)

    if getattr(value, "microsecond", 0) % 1000:
        return None
    if name == "amount":
        unscaled = int(value.scaleb(9, WIDE)).to_bytes(17, signed=True)
        schema, text = logical("bytes", "Decimal", json.dumps(base64_of(unscaled)))
        schema["parameters"] = {"scale": "9"}
    elif name == "day":
        schema, text = logical("int32", "Date", (value - EPOCH.date()).days)
    elif name == "clock":
        schema, text = logical("int32", "Time", (datetime.combine(EPOCH, value, UTC) - EPOCH) // timedelta(milliseconds=1))
    elif name == "instant":
        schema, text = logical("int64", "Timestamp", (value - EPOCH) // timedelta(milliseconds=1))
    else:
        schema, text = {"type": FIELDS[name][0].replace("long", "int64")}, as_json(value)
    struct = {"type": "struct", "fields": [{"field": "id", "type": "int64"}, {"field": name, **schema}]}
    return f'{{"schema":{json.dumps(struct)},"payload":{{"id":{number},"{name}":{text}}}}}'.encode()


def write_dynamodb(number, name, value):
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if name == "flag":
        attribute = {"BOOL": value}
    elif name == "raw":
        attribute = {"B": base64_of(base64_of(value).encode())}
    elif name in ("whole", "real", "amount"):
        attribute = {"N": as_json(value)}
    else:
        attribute = {"S": json.loads(as_json(value))}
    keys = {"id": {"N": str(number)}}
    return json.dumps({"eventName": "INSERT", "tableName": "t", "dynamodb": {"Keys": keys, "NewImage": {**keys, name: attribute}}}).encode()


DECODERS = {
    "json": (write_json, []),
    "avro": (write_avro, [{"type": "decode", "format": "avro", "schema": json.dumps(AVRO)}]),
    "protobuf": (write_protobuf, [{"type": "decode", "format": "protobuf", "schema": PROTO}]),
    "json_schema": (write_json, [{"type": "decode", "format": "json_schema", "schema": '{"type":"object"}'}]),
    "connect_json": (write_connect_json, [{"type": "decode", "format": "connect_json"}]),
    "dynamodb": (write_dynamodb, [{"type": "dynamodb", "value": "item"}]),
}


def from_json(line, bytes_of):
    row = json.loads(line, parse_float=Decimal, parse_int=lambda text: Decimal(text) if text == "-0" else int(text))
    readers = {
        "real": float,
        "amount": Decimal,
        "raw": bytes_of,
        "day": date.fromisoformat,
        "clock": time.fromisoformat,
        "instant": datetime.fromisoformat,
    }
    return {name: readers.get(name, lambda same: same)(value) for name, value in row.items() if value is not None}


def read_postgres(path):
    return [from_json(line, lambda text: bytes.fromhex(text[2:])) for line in path.read_text().split("\n")]


def read_jsonl(path):
    lines = b"".join(file.read_bytes() for file in path.glob("all/*")).splitlines()
    return [from_json(line, base64.b64decode) for line in lines]


def read_parquet(path):
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    # Python needs no time zone library for microseconds.
    found = database.execute("SELECT * REPLACE (epoch_us(instant) AS instant, clock::TIME AS clock) FROM read_parquet(?)", [f"{path}/**/*.parquet"])
    rows = [dict(zip([column[0] for column in found.description], row, strict=True)) for row in found.fetchall()]
    return [row | {"instant": None if row["instant"] is None else EPOCH + timedelta(microseconds=row["instant"])} for row in rows]


def read_avro(path):
    from fastavro import schemaless_reader

    return [schemaless_reader(io.BytesIO(bytes(record)), AVRO) for record in json.loads(path.read_text())]


SINKS = {"postgres": read_postgres, "jsonl": read_jsonl, "parquet": read_parquet, "avro": read_avro}


def print_input(decoder):
    write, transforms = DECODERS[decoder]
    records = [write(number, *field) for number, field in ROWS]
    columns = ", ".join(f'"{name}" {column}' for name, (_, column, *_) in FIELDS.items())
    print(
        json.dumps(
            {
                "records": [record.hex() for record in records if record is not None],
                "transforms": transforms,
                "avro_schema": AVRO,
                "create_table": f"CREATE TABLE t (id bigint, {columns})",
            }
        )
    )


def comparable(value):
    # This tells -0.0 from 0.0, and makes NaN equal to itself.
    return repr(value) if isinstance(value, float) else value


def check(decoder, sink, path, letters):
    written = [(number, field) for number, field in ROWS if DECODERS[decoder][0](number, *field) is not None]
    expected = {number: {name: comparable(value)} for number, (name, value) in written if not is_rejected(sink, value)}
    rows = SINKS[sink](Path(path))
    found = {row["id"]: {name: comparable(value) for name, value in row.items() if name != "id" and value is not None} for row in rows}
    wrong = {number: (expected.get(number), found.get(number)) for number in expected | found if expected.get(number) != found.get(number)}
    assert not wrong, wrong
    assert (len(rows), int(letters)) == (len(expected), len(written) - len(expected))


{"input": print_input, "check": check}[sys.argv[1]](*sys.argv[2:])
