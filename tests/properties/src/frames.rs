//! Records in Confluent's frame.

use std::sync::LazyLock;

use shardgate_api::json::Json;
use shardgate_formats::properties::Known;

fn file(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../e2e/formats/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

const TREE_AVSC: &str = r#"{"type":"record","name":"Tree","fields":[
    {"name":"big","type":{"type":"bytes","logicalType":"big-decimal"}},
    {"name":"wait","type":{"type":"fixed","name":"Wait","size":12,"logicalType":"duration"}},
    {"name":"at","type":{"type":"long","logicalType":"timestamp-millis"}},
    {"name":"more","type":{"type":"map","values":["null","Tree","shop.Address","double"]}}]}"#;

const TREE_PROTO: &str = r#"syntax = "proto2";
    import "google/protobuf/struct.proto"; import "google/type/date.proto";
    import "google/type/timeofday.proto"; import "confluent/type/decimal.proto";
    message Tree {
        required sfixed64 id = 1; optional string name = 2 [default = "x"]; map<bool, Tree> more = 3;
        optional google.protobuf.Value any = 4; optional google.type.Date day = 5;
        optional google.type.TimeOfDay time = 6; optional confluent.type.Decimal big = 7;
    }"#;

/// One for each of those two.
const TREES: [&str; 2] = [
    r#"{"big":1.5e-3,"wait":"P1M2DT3.004S","at":1,"more":{"a":{"big":1,"wait":"PT0S","at":0,"more":{}},"b":{"city":""},"c":"NaN"}}"#,
    r#"{"id":1,"more":{"true":{"id":2}},"any":{"a":[1,null,"b"]},"day":"2026-01-31","time":"08:00","big":-1.25}"#,
];

static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    let (mut known, [avsc, proto]) =
        (Known::default(), ["address.avsc", "address.proto"].map(file));
    let (avsc, proto) = (("shop.Address", &*avsc), ("address.proto", &*proto));
    known.add("avro", &file("order.avsc"), avsc, None);
    known.add("protobuf", &file("order.proto"), proto, Some("Events.Order"));
    known.add("json_schema", &file("order.json"), ("address.json", &file("address.json")), None);
    known.add("avro", TREE_AVSC, avsc, None);
    known.add("protobuf", TREE_PROTO, proto, None);
    known
});

pub fn some_frames() -> Vec<Vec<u8>> {
    let values = ["avro.jsonl", "protobuf.jsonl", "json_schema.jsonl"].map(file);
    let lines = (0..)
        .zip(values.iter().map(String::as_str).chain(TREES))
        .flat_map(|(id, lines)| lines.lines().map(move |line| (id, line)));
    lines
        .map(|(id, line)| KNOWN.encode(id, &Json::parse(&line.to_owned().into()).unwrap()).unwrap())
        .collect()
}

pub fn frames(input: &[u8]) -> bool {
    KNOWN.check(input)
}
