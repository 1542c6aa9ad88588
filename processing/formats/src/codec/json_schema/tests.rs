use serde_json::json;

use super::*;

fn check(schema: &Value, record: &Value) -> Result<(), String> {
    let checked = JsonSchemaCodec::of(schema.clone(), References(Arc::new([]))).unwrap();
    let record = Json::parse(&record.to_string().into()).unwrap();
    checked.check(&record).map_err(|codec_error| codec_error.to_string())
}

#[test]
fn counting_does_not_change_what_is_valid() {
    let schemas = [
        json!({ "pattern": r"^\w+\d$" }),
        json!({ "type": "string", "minLength": 2, "pattern": r"\p{L}\b" }),
        json!({ "pattern": r"^(?!a)(.)\1" }),
        json!({ "propertyNames": { "pattern": "^a" } }),
        json!({ "patternProperties": { "^(?!a)": { "type": "string" } }, "additionalProperties": false }),
        json!({ "uniqueItems": true }),
        json!({ "enum": [1, { "a": 1 }], "not": { "const": 1.0 } }),
        json!({ "contentMediaType": "application/json" }),
    ];
    let records = json!([
        "a1", "é1", "bb", "aa", "[1]", 1, null, { "a": 1 }, { "b": "x" }, [1, 1.0], [0, -0.0], [1, "1", [1]],
        [{ "a": 1, "b": 2 }, { "b": 2, "a": 1.0 }], [u64::MAX, u64::MAX - 1], [[1, 2], [2, 1]],
    ]);
    for schema in &schemas {
        let plain = jsonschema::draft7::new(schema).unwrap();
        for record in records.as_array().unwrap() {
            assert_eq!(check(schema, record).is_ok(), plain.is_valid(record), "{schema} {record}");
        }
    }
}

#[test]
fn a_reason_names_the_field_and_the_pattern_and_quotes_no_data() {
    let schema = json!({ "properties": { "a": { "items": { "pattern": "^x" } } } });
    assert_eq!(
        check(&schema, &json!({ "a": ["x", "secret"] })).unwrap_err(),
        r#"the field `a[1]` breaks a rule: the value does not match "^x""#
    );
}

#[test]
fn a_large_ordinary_record_is_within_the_limits() {
    let item = json!({
        "properties": { "id": { "type": "integer" }, "name": { "pattern": "^(?!-)[a-z ]+$" } },
        "patternProperties": { "^x-": { "pattern": "^[0-9]+$" } },
    });
    let schema = json!({ "items": { "$ref": "#/definitions/item" }, "uniqueItems": true, "definitions": { "item": item } });
    let items = (0..30_000).map(|id| json!({ "id": id, "name": "a name", "x-count": "12" }));
    assert_eq!(check(&schema, &items.collect()), Ok(()));
}
