//! The limits of `docs/limits.md` that need no server. The system ends a run that takes too much.

use std::fs;
use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// Seconds of CPU time, and KiB of memory. They suit a build without optimization.
const CAPS: &str = "ulimit -t 30 && ulimit -d 400000";

/// Returns the exit code, and all output.
fn run(command: &str, file: &str) -> (Option<i32>, String) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("p.yaml"), file).unwrap();
    fs::write(folder.path().join("large"), "x".repeat(1 << 20)).unwrap();
    let output = Command::new("sh")
        .args(["-c", &format!("{CAPS} && exec \"$0\" {command} p.yaml 2>&1")])
        .arg(env!("CARGO_BIN_EXE_shardgate"))
        .current_dir(&folder)
        .envs(shardgate_kinesis_fake::AWS_ENV)
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stdout).chars().take(2000).collect())
}

/// A valid pipeline, with `keys` in place of its own.
fn pipeline(keys: Value) -> String {
    let mut all = json!({
        "name": "p",
        "source": { "type": "kinesis", "stream": "s" },
        "sink": { "type": "kafka", "brokers": "127.0.0.1:1", "topic": "t" },
    });
    all.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    all.to_string()
}

fn numbered(count: usize, item: impl Fn(usize) -> Value) -> Vec<Value> {
    (0..count).map(item).collect()
}

#[test]
fn each_limit_of_a_pipeline_can_be_reached_and_not_passed() {
    let name = |index| json!(format!("n{index}"));
    type Keys<'a> = &'a dyn Fn(usize) -> Value;
    let cases: [(usize, Keys, &str); 9] = [
        (100, &|n| json!({ "name": "n".repeat(n) }), "100"),
        (256, &|n| json!({ "tasks": n }), "from 1 to 256"),
        (600, &|n| json!({ "commit": { "interval": format!("{n}s") } }), "at most 10m"),
        (500, &|n| json!({ "source": { "type": "kinesis", "streams": numbered(n, name) } }), "500"),
        (
            1000,
            &|n| json!({ "source": { "type": "kafka", "brokers": "127.0.0.1:2", "topics": numbered(n, name) } }),
            "1000",
        ),
        (1000, &|n| json!({ "source": { "type": "generate", "splits": n } }), "1000"),
        (
            64,
            &|n| json!({ "transforms": numbered(n, |i| json!({ "type": "split", "id": name(i) })) }),
            "up to 64 items",
        ),
        (
            16 << 10,
            &|n| json!({ "transforms": [{ "type": "jq", "value": format!("\"{}\"", "x".repeat(n - 2)) }] }),
            "16KiB",
        ),
        (
            2000,
            &|n| json!({ "discard_state": numbered(n, |_| json!("${UNSET:-x}")) }),
            "more than 2000 `${...}`",
        ),
    ];
    for (limit, keys, cause) in cases {
        let (code, output) = run("validate", &pipeline(keys(limit)));
        assert_eq!(code, Some(0), "{output}");
        let (code, output) = run("validate", &pipeline(keys(limit + 1)));
        assert!(code == Some(2) && output.replace(',', "").contains(cause), "{cause}: {output}");
    }
}

#[test]
fn a_file_that_would_take_long_or_much_memory_is_refused() {
    let aliases = |each: &str| -> String {
        let line =
            |n: usize| format!("a{n}: &a{n} {}\n", each.replace('*', &format!("*a{}", n - 1)));
        "a0: &a0 {x: y}\n".to_owned() + &(1..40).map(line).collect::<String>()
    };
    for (file, cause) in [
        (aliases("[*, *, *]"), "larger than 4MiB"),
        (aliases("{<<: [*, *, *]}"), "larger than 4MiB"),
        (aliases("[[[[*]]]]"), "32 levels deep"),
        (
            format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(100_000)),
            "larger than 4MiB",
        ),
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "32 levels deep"),
        ("- ".repeat(500_000), "32 levels deep"),
        ("---\n".repeat(250_000), "larger than 4MiB"),
        ("a: &a [*a]".to_owned(), "refers to itself"),
        ("#".repeat(2 << 20), "larger than 1MiB"),
        (pipeline(json!({ "discard_state": vec!["${file:large}"; 50_000] })), "more than 4MiB"),
        (pipeline(json!({ "name": "${file:/dev/zero}" })), "larger than 1MiB"),
        (pipeline(json!({ "discard_state": ["x".repeat(300_000)] })), "256KiB"),
    ] {
        let (code, output) = run("validate", &file);
        assert!(code == Some(2) && output.contains(cause), "{cause}: {code:?} {output}");
    }
}

#[test]
fn a_record_that_would_take_long_or_much_memory_is_rejected() {
    let packed = |piece: &str, times: usize, ends: [&str; 2]| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        let pieces = [ends[0]].into_iter().chain(vec![piece; times]).chain([ends[1]]);
        pieces.for_each(|piece| encoder.write_all(piece.as_bytes()).unwrap());
        base64_simd::STANDARD.encode_to_string(encoder.finish().unwrap())
    };
    let (jq, one) = (|code| json!({ "type": "jq", "value": code }), packed("", 0, ["1", ""]));
    let wide = format!("{{\"{}\":{{", "k".repeat(1 << 20));
    let fields: String = (0..100).map(|index| format!("\"{index}\":0,")).collect();
    for (transform, value, cause) in [
        (jq("."), packed(&"x".repeat(1 << 20), 1000, ["", ""]), "more than `max_size`"),
        // An empty zstd frame that asks for 64 MiB.
        (jq("."), "KLUv/QCAAQAA".into(), "window of more than 32MiB"),
        (jq("."), packed(&"[".repeat(1000), 10_000, ["", ""]), "128 levels"),
        (jq("."), packed(&"0,".repeat(1000), 7000, ["[", "0]"]), "32MiB"),
        (json!({ "type": "split" }), packed(&"0\n".repeat(1000), 7000, ["", ""]), "32MiB"),
        (json!({ "type": "flatten" }), packed(&fields, 1, [&wide, "\"z\":0}}"]), "16MiB"),
        (jq("last(repeat(1))"), one.clone(), "8 million steps"),
        (jq("\"x\" * 1e12"), one.clone(), "64MiB"),
        (jq(r#""a" * 1e6 | [match("(a)()()()()()()()()()"; "g")]"#), one.clone(), "64MiB"),
        (jq("def f: [f]; f"), one.clone(), "recurses too deeply"),
    ] {
        let test = json!({ "name": cause, "input": [{ "value_base64": value }], "output": [{ "rejected": cause }] });
        let file = json!({ "transforms": [{ "type": "decompress" }, transform], "tests": [test] });
        let (code, output) = run("test", &file.to_string());
        assert_eq!(code, Some(0), "{cause}: {output}");
    }
}

/// Expects `transforms` to reject `value` for `cause`.
#[track_caller]
fn assert_rejected(transforms: Value, value: &Value, cause: &str) {
    let test = json!({ "name": cause, "input": [{ "value": value.to_string() }], "output": [{ "rejected": cause }] });
    let (code, output) =
        run("test", &json!({ "transforms": transforms, "tests": [test] }).to_string());
    assert_eq!(code, Some(0), "{cause}: {output}");
}

#[test]
fn a_regular_expression_that_would_take_long_rejects_its_record() {
    let record = json!({ "text": "0123456789abcdef".repeat(6400) });
    let masking = json!({ "type": "jq", "value": r#".text |= gsub("[\\w.]+@[\\w.]+|\\d"; "*")"# });
    assert_rejected(json!([masking]), &record, "8 million steps");

    let (rename, slow) = (json!({ "type": "jq", "topic": ".text" }), r".*\w{5000}z");
    for step in [
        json!({ "type": "regex_router", "regex": slow, "replacement": "a" }),
        json!({ "type": "filter", "when": { "type": "topic_name_matches", "pattern": slow } }),
    ] {
        assert_rejected(json!([rename, step]), &record, "1 million steps");
    }
}

fn checking(schema: &Value) -> Value {
    json!([{ "type": "decode", "format": "json_schema", "schema": schema.to_string() }])
}

#[test]
fn a_wrong_leaf_under_a_recursive_one_of_is_rejected_in_little_memory() {
    let node = |operator| {
        let arguments = json!({ "type": "array", "items": { "$ref": "#" } });
        json!({ "type": "object", "properties": { "op": { "const": operator }, "args": arguments } })
    };
    let schema = json!({ "oneOf": [node("and"), node("or"), node("not"), { "type": "string" }] });
    let record = (0..14).fold(json!(1), |inner, _| json!({ "op": "and", "args": [inner] }));
    assert_rejected(checking(&schema), &record, "breaks a rule");
}

#[test]
fn errors_that_each_repeat_a_long_name_are_not_all_built() {
    let list = json!({ "additionalProperties": { "items": { "type": "string" } } });
    let record = json!({ "k".repeat(100_000): vec![1; 20_000] });
    assert_rejected(checking(&json!({ "anyOf": [list, false] })), &record, "breaks a rule");
}

#[test]
fn a_json_schema_that_would_take_long_rejects_its_record() {
    let rules = numbered(200, |index| json!({ "not": { "const": [format!("{index:0500}")] } }));
    let text = json!("ab".repeat(100_000));
    for (schema, record) in [
        (json!({ "items": { "allOf": rules } }), json!(vec![[0]; 100_000])),
        (json!({ "pattern": "a[ab]{5000}z" }), text.clone()),
        (json!({ "not": { "pattern": "^(?:(?=[ab]*$).)*$" } }), text),
    ] {
        assert_rejected(checking(&schema), &record, "16 million steps");
    }
}

#[test]
fn an_encoded_record_that_claims_much_or_nests_deeply_is_rejected() {
    let decode =
        |format, schema: &str| json!({ "type": "decode", "format": format, "schema": schema });
    let chain = r#"{"type":"record","name":"A","fields":[{"name":"a","type":["null","A"]}]}"#;
    let nulls = r#"{"type":"array","items":{"type":"array","items":"null"}}"#;
    let proto = r#"syntax = "proto3"; message A { A a = 1; repeated A all = 2; }"#;
    let nested = (0..200).fold(Vec::new(), |inner: Vec<u8>, _| {
        [vec![0x0a, inner.len() as u8 | 0x80, (inner.len() >> 7) as u8], inner].concat()
    });
    let huge = [&[0xfe; 8][..], &[0x7f]].concat();
    for (transform, value, cause) in [
        (decode("avro", r#""bytes""#), huge.clone(), "claims more bytes"),
        (decode("avro", nulls), huge.clone(), "32MiB"),
        // Lists of 8,191 nulls, which take three bytes each.
        (decode("avro", nulls), [vec![0xfe, 0x7f], [0xfe, 0x7f, 0].repeat(8191)].concat(), "32MiB"),
        (decode("avro", chain), vec![2; 100_000], "128 levels"),
        (decode("protobuf", proto), [vec![0x0a], huge].concat(), "claims more bytes"),
        (decode("protobuf", proto), nested, "128 levels"),
        (decode("protobuf", proto), [0x12, 0].repeat(200_000), "32MiB"),
        (decode("json_schema", "{}"), vec![b'['; 100_000], "128 levels"),
    ] {
        let value = base64_simd::STANDARD.encode_to_string(value);
        let test = json!({ "name": cause, "input": [{ "value_base64": value }], "output": [{ "rejected": cause }] });
        let (code, output) =
            run("test", &json!({ "transforms": [transform], "tests": [test] }).to_string());
        assert_eq!(code, Some(0), "{cause}: {output}");
    }
}

#[test]
fn a_schema_that_would_overflow_the_stack_does_not() {
    let option = format!("option (a) = {{ {}{} }};", "a < ".repeat(30_000), "> ".repeat(30_000));
    let refs =
        (0..5000).map(|at| (at.to_string(), json!({ "$ref": format!("#/$defs/{}", at + 1) })));
    let refs: serde_json::Map<_, _> = refs.chain([("5000".into(), json!({}))]).collect();
    let entry = "message A { repeated B b = 1; } message B { option map_entry = true; }";
    for (format, schema, cause) in [
        ("protobuf", "message a{//}\n".repeat(15_000), "recursion limit"),
        ("protobuf", option, "it has no message"),
        ("protobuf", entry.into(), "must have the fields 1 and 2"),
        ("json_schema", json!({ "$ref": "#/$defs/0", "$defs": refs }).to_string(), "subschemas"),
        ("json_schema", json!({ "allOf": [{ "$ref": "#" }] }).to_string(), "subschemas"),
        ("avro", "[".repeat(100_000), "recursion limit"),
    ] {
        let transform = json!({ "type": "decode", "format": format, "schema": schema });
        let test = json!({ "name": cause, "input": [], "output": [] });
        let (code, output) =
            run("test", &json!({ "transforms": [transform], "tests": [test] }).to_string());
        assert!(code.is_some_and(|code| code > 0) && output.contains(cause), "{cause}: {output}");
    }

    let wrapped = (0..2).fold(json!({ "$ref": "#" }), |inner, _| json!({ "anyOf": [inner] }));
    let schema = json!({ "type": "array", "items": wrapped }).to_string();
    let value = format!("{}1{}", "[".repeat(128), "]".repeat(128));
    let test = json!({ "name": "deep", "input": [{ "value": value }], "output": [{ "rejected": "breaks a rule" }] });
    let transform = json!({ "type": "encode", "format": "json_schema", "schema": schema });
    let (code, output) =
        run("test", &json!({ "transforms": [transform], "tests": [test] }).to_string());
    assert_eq!(code, Some(0), "{output}");
}
