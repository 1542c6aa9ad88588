"""Confluent's serializers and pyarrow, as the independent writers and readers of the formats.

    peer.py write FORMAT REGISTRY TOPIC   registers the schemas, and prints each order in hex
    peer.py read FORMAT REGISTRY TOPIC HEX...   expects these to be the orders
    peer.py table FORMAT FILE             expects this Parquet file to hold the orders
    peer.py rows FILE...                  prints each file's compression and rows as JSON
"""

import datetime as dt
import importlib
import json
import sys
import tempfile
import uuid
from decimal import Decimal
from pathlib import Path

HERE = Path(__file__).parent
AT = dt.datetime(2026, 1, 31, 8, 0, 0, 1, dt.UTC)
TENTH = 0.10000000149011612  # in 32 bits

AVRO = [
    {
        "id": 2**53 + 1,
        "state": "PAID",
        "total": Decimal("-12345678901234567890.1234"),
        "fee": Decimal("-0.05"),
        "weight": TENTH,
        "gift": True,
        "token": b"\x00\xff",
        "reference": uuid.UUID("123e4567-e89b-12d3-a456-426614174000"),
        "day": AT.date(),
        "opens": dt.time(8, 30, 0, 250_000),
        "at": AT,
        "local": dt.datetime.fromisoformat("1969-12-31T23:59:59.999"),
        "to": {"city": "Tromsø", "zip": 9008},
        "payment": {"digits": 4242},
        "items": [{"sku": "a", "sizes": [1.5, None]}, {"sku": "", "sizes": []}],
        "labels": {"a b": ["x", "y"], "none": []},
    },
    {
        "id": -(2**63),
        "state": "NEW",
        "total": Decimal(0),
        "fee": Decimal("9999.99"),
        "weight": 0.5,
        "gift": False,
        "token": b"\xff",
        "reference": uuid.UUID(int=0),
        "day": dt.date.max,
        "opens": dt.time(),
        "at": dt.datetime(1900, 1, 1, tzinfo=dt.UTC),
        "local": None,
        "to": None,
        "payment": 7,
        "items": [],
        "labels": {},
    },
]

PROTOBUF = [
    {
        "id": -(2**53) - 1,
        "serial": 2**64 - 1,
        "change": -3,
        "mask": 2**32 - 1,
        "weight": TENTH,
        "gift": True,
        "token": b"\x00\xff",
        "state": "PAID",
        "at": AT,
        "wait": {"seconds": -1, "nanos": -500_000_000},
        "note": {},
        "to": {"city": "Tromsø", "zip": 0},
        "account": 0,
        "items": [{"sku": "a", "sizes": [1.5, -2.25]}, {"sku": "", "sizes": []}],
        "labels": {-1: "x"},
    },
    {"weight": 0.5, "voucher": "v"},
]

JSON = [json.loads(line) for line in (HERE / "json_schema.jsonl").read_text().splitlines()]

# As columns. A union of several types is JSON text, and the keys of a map are text.
UNSET = dict.fromkeys(["at", "wait", "note", "to", "voucher", "account"])
ZEROS = dict.fromkeys(["id", "serial", "change", "mask"], 0) | {"gift": False, "token": b"", "state": "NEW", "items": [], "labels": {}}
TABLES = {
    "avro": [
        order | {"reference": str(order["reference"]), "payment": json.dumps(order["payment"], separators=",:")} for order in AVRO
    ],
    "protobuf": [UNSET | PROTOBUF[0] | {"wait": "-1.5s", "note": "", "labels": {"-1": "x"}}, UNSET | ZEROS | PROTOBUF[1]],
    "json_schema": [
        JSON[0] | {"at": AT, "payment": "7", "items": [{"sku": "a"}, {"sku": None}]},
        dict.fromkeys(JSON[0]) | {"id": 2, "payment": '"voucher"'},
    ],
}


def with_address(client, topic, ending, kind, name):
    from confluent_kafka.schema_registry import Schema, SchemaReference

    subject = f"{topic}-address"
    client.register_schema(subject, Schema((HERE / f"address.{ending}").read_text(), kind))
    return Schema((HERE / f"order.{ending}").read_text(), kind, [SchemaReference(name, subject, 1)])


def avro(client, topic):
    from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer

    return AvroSerializer(client, with_address(client, topic, "avsc", "AVRO", "shop.Address")), AvroDeserializer(client), AVRO


def protobuf(client, _topic):
    from confluent_kafka.schema_registry.protobuf import (
        ProtobufDeserializer,
        ProtobufSerializer,
    )
    from grpc_tools import protoc

    with tempfile.TemporaryDirectory() as folder:
        built_in = Path(protoc.__file__).with_name("_proto")
        assert protoc.main(["", f"-I{HERE}", f"-I{built_in}", f"--python_out={folder}", "order.proto", "address.proto"]) == 0
        sys.path.append(folder)
        order = importlib.import_module("order_pb2").Events.Order
    return ProtobufSerializer(order, client), ProtobufDeserializer(order, {}, client), [order(**each) for each in PROTOBUF]


def json_schema(client, topic):
    from confluent_kafka.schema_registry.json_schema import (
        JSONDeserializer,
        JSONSerializer,
    )

    schema = with_address(client, topic, "json", "JSON", "address.json")
    return JSONSerializer(schema, client), JSONDeserializer(None, schema_registry_client=client), JSON


def serde(form, registry, topic):
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.serialization import SerializationContext

    make = {"avro": avro, "protobuf": protobuf, "json_schema": json_schema}[form]
    return *make(SchemaRegistryClient({"url": registry}), topic), SerializationContext(topic, "value")


def write(form, registry, topic):
    serializer, _, orders, context = serde(form, registry, topic)
    for order in orders:
        print(serializer(order, context).hex())


def read(form, registry, topic, *records):
    _, deserializer, orders, context = serde(form, registry, topic)
    found = [deserializer(bytes.fromhex(record), context) for record in records]
    assert found == orders, found


def parquet(file):
    from pyarrow.parquet import ParquetFile

    opened = ParquetFile(file)
    return opened.metadata.row_group(0).column(0).compression, opened.read().to_pylist(maps_as_pydicts="strict")


def table(form, file):
    found = parquet(file)[1]
    assert found == TABLES[form], found


def rows(*files):
    for file in files:
        print(json.dumps(parquet(file), default=str))


{"write": write, "read": read, "table": table, "rows": rows}[sys.argv[1]](*sys.argv[2:])
