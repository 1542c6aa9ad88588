//! Each type and each partition transform, as other tools read them.

use serde_json::{Value, json};
use shardgate_test_rig::IcebergCatalog;

use super::{TABLE, into_catalog, put, read_with, sorted};

const UUID: &str = "f79c3e09-677c-4bbd-a479-3f349cb785e7";

/// Each column's name and type, and three values in the form in which the readers print them.
fn columns() -> Vec<(&'static str, Value, [Value; 3])> {
    let long_text = format!("{}é", "z".repeat(300));
    let field = |id: i32, name: &str, kind: Value| json!({ "id": id, "name": name, "type": kind, "required": false });
    let list = |id: i32, kind: Value| json!({ "type": "list", "element-id": id, "element": kind, "element-required": false });
    let point = json!({ "type": "struct", "fields": [field(103, "x", json!("double")), field(104, "tags", list(105, json!("string")))] });
    let map = json!({ "type": "map", "key-id": 106, "key": "string", "value-id": 107, "value": "int", "value-required": false });
    let three = |values: Value| -> [Value; 3] { serde_json::from_value(values).unwrap() };
    vec![
        ("id", json!("int"), three(json!([1, 2, 3]))),
        ("flag", json!("boolean"), three(json!([true, false, null]))),
        ("small", json!("int"), three(json!([i32::MAX, -7, null]))),
        ("big", json!("long"), three(json!([i64::MAX, -9_007_199_254_740_993_i64, null]))),
        ("single", json!("float"), three(json!([1.5, "-Infinity", null]))),
        ("wide", json!("double"), three(json!([0.1, "NaN", null]))),
        ("cents", json!("decimal(9, 2)"), three(json!(["1234567.89", "-0.01", null]))),
        (
            "micros",
            json!("decimal(18, 6)"),
            three(json!(["123456789012.345678", "-1.280000", null])),
        ),
        (
            "exact",
            json!("decimal(38, 10)"),
            three(json!(["9999999999999999999999999999.9999999999", "-0.0000000001", null])),
        ),
        ("day", json!("date"), three(json!(["9999-12-31", "1969-12-31", null]))),
        ("clock", json!("time"), three(json!(["23:59:59.999999", "00:00", null]))),
        (
            "local",
            json!("timestamp"),
            three(json!(["2026-01-31T08:00:00.000001", "1969-12-30T23:59:59.500", null])),
        ),
        (
            "instant",
            json!("timestamptz"),
            three(json!(["2026-01-31T08:00Z", "1900-01-01T00:00:00.000001Z", null])),
        ),
        ("text", json!("string"), three(json!([long_text, "", null]))),
        ("odd name.1", json!("string"), three(json!(["a/../b", "'; --", null]))),
        ("uuid", json!("uuid"), three(json!([UUID, "00000000-0000-0000-0000-000000000001", null]))),
        ("fixed", json!("fixed[3]"), three(json!(["/wAB", "AAAA", null]))),
        ("bytes", json!("binary"), three(json!(["AP8BAgM=", "", null]))),
        (
            "points",
            list(102, point),
            three(
                json!([[{ "x": 1.5, "tags": ["a", null] }, null, { "x": null, "tags": [] }], [], null]),
            ),
        ),
        ("counts", map, three(json!([{ "a": 1, "b": null }, {}, null]))),
    ]
}

/// Writes the values into a table that is partitioned by `spec`, and returns them as rows.
fn write(catalog: &IcebergCatalog, table: &str, spec: &[(&str, &str)]) -> Vec<Value> {
    let columns = columns();
    let fields = (1..).zip(&columns).map(|(id, (name, kind, _))| json!({ "id": id, "name": name, "type": kind, "required": id == 1 }));
    let spec = (1000..).zip(spec).map(|(id, (transform, column))| {
        let source = 1 + columns.iter().position(|(name, ..)| name == column).unwrap();
        let name =
            if *transform == "identity" { column.to_string() } else { format!("{column} {id}") };
        json!({ "source-id": source, "field-id": id, "name": name, "transform": transform })
    });
    let schema = json!({ "type": "struct", "fields": Vec::from_iter(fields) });
    catalog.create(table, json!({ "schema": schema, "partition-spec": { "spec-id": 0, "fields": Vec::from_iter(spec) } }));
    let row = |index: usize| {
        columns.iter().map(|(name, _, values)| (name.to_string(), values[index].clone())).collect()
    };
    let rows: Vec<Value> = (0..3).map(|index| Value::Object(row(index))).collect();
    let mut rig = into_catalog(catalog, 1, json!({ "table": table }));
    put(&rig, &rows);
    rig.start().wait_for_metric("records_committed_total", 3);
    assert_eq!(sorted(catalog.rows(table)), rows);
    catalog.run("audit", table);
    rows
}

#[test]
fn every_type_reads_back_equal_in_java_pyiceberg_and_duckdb() {
    let catalog = IcebergCatalog::start(None);
    let mut rows = write(&catalog, TABLE, &[]);
    assert_eq!(read_with("duckdb", &catalog, TABLE, None), rows);
    // pyiceberg reads a list of structs that is null as an empty list.
    rows[2]["points"] = json!([]);
    assert_eq!(read_with("pyiceberg", &catalog, TABLE, None), rows);
}

#[test]
fn every_partition_transform_agrees_with_java() {
    let catalog = IcebergCatalog::start(None);
    let hashable = [
        "small", "big", "cents", "exact", "day", "clock", "local", "instant", "text", "uuid",
        "fixed", "bytes",
    ];
    let others = ["flag", "single", "wide", "odd name.1"];
    write(
        &catalog,
        "by.identity",
        &Vec::from_iter(hashable.iter().chain(&others).map(|column| ("identity", *column))),
    );
    write(&catalog, "by.bucket", &hashable.map(|column| ("bucket[16]", column)));
    write(
        &catalog,
        "by.truncate",
        &["small", "big", "cents", "exact", "text", "bytes"].map(|column| ("truncate[3]", column)),
    );
    write(
        &catalog,
        "by.time",
        &[("year", "day"), ("day", "local"), ("hour", "instant"), ("void", "small")],
    );
    write(&catalog, "by.month", &[("month", "day"), ("month", "local"), ("year", "instant")]);
}

#[test]
fn nested_columns_are_added_and_widened_in_each_topic_s_table() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({ "table": "raw.{topic}", "evolve": true }));
    let envelope = |kind: &str, more: Value, item: Value| {
        let fields =
            [vec![json!({ "field": "count", "type": kind })], more.as_array().unwrap().clone()]
                .concat();
        let items = json!({ "field": "items", "type": "array", "items": { "type": "struct", "fields": fields } });
        json!({ "schema": { "type": "struct", "fields": [{ "field": "id", "type": "int32" }, items] }, "payload": item })
    };
    rig.pipeline["transforms"] = json!([
        { "type": "decode", "format": "connect_json" },
        { "type": "regex_router", "regex": ".*", "replacement": "Shop.Order-Items" },
    ]);
    let day = json!([{ "field": "day", "type": "int32", "name": "org.apache.kafka.connect.data.Date", "optional": true }]);
    put(&rig, [envelope("int32", json!([]), json!({ "id": 0, "items": [{ "count": 1 }] }))]);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    put(
        &rig,
        [envelope(
            "int64",
            day,
            json!({ "id": 1, "items": [{ "count": 5_000_000_000_i64, "day": 1 }] }),
        )],
    );
    worker.wait_for_metric("records_committed_total", 2);
    let expected = [
        json!({ "id": 0, "items": [{ "count": 1, "day": null }] }),
        json!({ "id": 1, "items": [{ "count": 5_000_000_000_i64, "day": "1970-01-02" }] }),
    ];
    assert_eq!(sorted(catalog.rows("raw.shop_order_items")), expected);
}
