//! `encode` with a schema that it derives, and the types that reach a sink.

use serde_json::json;
use shardgate_test_rig::{Isolation, Postgres, Registry, request};

use super::note_schema;
use crate::rig;

#[test]
fn plain_json_grows_one_schema_and_a_field_of_another_kind_rejects_its_record() {
    let registry = Registry::start();
    for format in ["avro", "protobuf", "json_schema"] {
        let mut rig = rig(1);
        let values = [
            r#"{"id":1,"note":null}"#,
            r#"{"id":2.5,"note":"a"}"#,
            r#"{"note":7}"#,
            r#"{"id":3,"to":{"zip":1}}"#,
            r#"{"note":"b"}"#,
        ];
        values.iter().for_each(|value| {
            drop(rig.kinesis.stream(|stream| stream.put("key", value.as_bytes())))
        });
        rig.pipeline["transforms"] = json!([
            { "type": "encode", "registry": registry.url, "format": format, "derive": true },
            { "type": "decode", "registry": registry.url },
            { "type": "jq", "value": "[((.id // 0) * 2 | floor), .note, .to.zip]" },
        ]);
        let letters = rig.keep_dead_letters();
        let _worker = rig.start();
        let mut tail = rig.tail(Isolation::Committed);
        let found: Vec<_> = tail.wait_for(4).iter().map(|message| &*message.value).collect();
        assert_eq!(
            found,
            ["[2,null,null]", r#"[5,"a",null]"#, "[6,null,1]", r#"[0,"b",null]"#],
            "{format}"
        );
        let letter = &rig.kafka.read(&letters, Isolation::Committed)[0];
        assert!(
            letter
                .header("__connect.errors.exception.message")
                .unwrap()
                .contains("`note` is a number")
        );
        let (address, path) = registry.direct_url["http://".len()..].split_once('/').unwrap();
        let versions = request(
            address,
            "GET",
            &format!("/{path}/subjects/{}-value/versions", rig.name),
            &[],
            "",
        );
        assert_eq!(versions.json(), json!([1, 2, 3]), "{format}");
    }
}

#[test]
fn an_empty_object_can_gain_fields_and_arrays_can_be_nested() {
    let registry = Registry::start();
    for format in ["avro", "protobuf", "json_schema"] {
        let mut rig = rig(1);
        for value in [r#"{"b":{},"m":[[1,2]]}"#, r#"{"b":{"x":1},"m":[[3]]}"#] {
            rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()));
        }
        rig.pipeline["transforms"] = json!([
            { "type": "encode", "registry": registry.url, "format": format, "derive": true },
            { "type": "decode", "registry": registry.url },
            { "type": "jq", "value": "[.b.x, (.m[0] | fromjson? // .)]" },
        ]);
        let _worker = rig.start();
        let mut tail = rig.tail(Isolation::Committed);
        let found: Vec<_> = tail.wait_for(2).iter().map(|message| &*message.value).collect();
        assert_eq!(found, ["[null,[1,2]]", "[1,[3]]"], "{format}");
    }
}

#[test]
fn types_survive_transforms_and_a_derived_schema_and_make_a_table_s_columns() {
    let (registry, postgres, mut rig) = (Registry::start(), Postgres::started(), rig(1));
    let place = json!({ "type": "record", "name": "Place", "fields": [{ "name": "since", "type": { "type": "int", "logicalType": "date" } }] });
    let mut schema = note_schema(&[
        json!({ "name": "total", "type": { "type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2 } }),
        json!({ "name": "at", "type": { "type": "long", "logicalType": "timestamp-micros" } }),
        json!({ "name": "born", "type": { "type": "int", "logicalType": "date" } }),
        json!({ "name": "count", "type": "int" }),
        json!({ "name": "token", "type": ["null", "bytes"] }),
        json!({ "name": "to", "type": ["null", place] }),
    ]);
    schema["namespace"] = json!(rig.name);
    let value = r#"{"text":"a","total":1.50,"at":"2026-01-31T08:00:00Z","born":"1990-01-01","count":7,"token":null,"to":null}"#;
    rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()));
    let local = |kind| json!({ "type": kind, "format": "avro", "schema": schema.to_string() });
    rig.pipeline["transforms"] = json!([
        local("encode"), local("decode"),
        { "type": "flatten", "delimiter": "_" },
        { "type": "replace_field", "renames": "total:price" },
        { "type": "mask_field", "fields": "born" },
        { "type": "cast", "spec": "count:int16" },
        { "type": "jq", "value": ".placed = .at | del(.at) | .length = (.text | length)" },
        { "type": "encode", "registry": registry.url, "format": "avro", "derive": true, "subject": "{record}" },
        { "type": "decode", "registry": registry.url },
    ]);
    rig.pipeline["sink"] =
        json!({ "type": "postgres", "url": postgres.url, "table": "t", "create_table": true });
    let _worker = rig.start();
    postgres.wait_for("t", 1);
    let columns = "SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum) \
                   FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 0";
    assert_eq!(
        postgres.query(columns),
        [
            "text text, price numeric(9,2), born date, count smallint, token bytea, to_since date, placed timestamp with time zone, length bigint"
        ]
    );
    assert_eq!(
        postgres.query("SELECT * FROM t"),
        ["a|1.50|1970-01-01|7|NULL|NULL|2026-01-31 08:00:00+00|1"]
    );
    let (address, path) = registry.direct_url["http://".len()..].split_once('/').unwrap();
    assert_eq!(
        request(address, "GET", &format!("/{path}/subjects/{}.Note/versions", rig.name), &[], "")
            .code,
        200
    );
}
