"""Prints a table's rows as JSON, in the same form as IcebergJobs.java.

read.py duckdb|pyiceberg CATALOG_URL TABLE [S3_ENDPOINT]
"""

import base64
import datetime
import decimal
import importlib
import json
import math
import pathlib
import sys
import urllib.request

reader, url, table, *endpoint = sys.argv[1:]


def with_pyiceberg():
    from pyiceberg.catalog.rest import RestCatalog

    settings = {"s3.region": "us-east-1"} | ({"s3.endpoint": endpoint[0]} if endpoint else {})
    rows = RestCatalog("test", uri=url, **settings).load_table(table).scan().to_arrow()
    return rows.to_pylist(maps_as_pydicts="strict")


def with_duckdb():
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ["avro", "httpfs", "iceberg"]:
        package = pathlib.Path(importlib.import_module(f"duckdb_extension_{name}").__file__).parent
        database.execute(f"LOAD '{next(package.rglob('*.duckdb_extension'))}'")
    for each in endpoint:
        database.execute(
            "CREATE SECRET (TYPE s3, KEY_ID 'fake', SECRET 'fake', REGION 'us-east-1', URL_STYLE 'path', "
            f"USE_SSL false, ENDPOINT '{each.removeprefix('http://')}')"
        )
    namespace, name = table.split(".")
    with urllib.request.urlopen(f"{url}/v1/namespaces/{namespace}/tables/{name}") as reply:
        metadata = json.load(reply)["metadata-location"]
    result = database.execute("SELECT * FROM iceberg_scan(?)", [metadata])
    return [dict(zip([column[0] for column in result.description], row)) for row in result.fetchall()]


def java_time(time):
    """Java leaves out the seconds and the digits that are zero."""
    digits = "microseconds" if time.microsecond % 1000 else "milliseconds" if time.microsecond else None
    return time.isoformat(timespec=digits or ("seconds" if time.second else "minutes"))


def plain(value):
    match value:
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list():
            return [plain(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case decimal.Decimal():
            return format(value, "f")
        case datetime.datetime() if value.tzinfo:
            return java_time(value.astimezone(datetime.UTC).replace(tzinfo=None)) + "Z"
        case datetime.datetime() | datetime.time():
            return java_time(value)
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | bool() | int() | float() | str():
            return value
    return str(value)


json.dump(plain(with_duckdb() if reader == "duckdb" else with_pyiceberg()), sys.stdout)
