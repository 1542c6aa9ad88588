use super::*;

fn json(text: &str) -> Json {
    Json::parse(&text.to_owned().into()).unwrap()
}

fn inferred(text: &str) -> Type {
    Schema::unknown().fit(&json(text)).unwrap().kind().clone()
}

#[test]
fn a_number_gets_a_type_that_keeps_its_digits() {
    for (kind, numbers) in [
        (Type::Int64, &["0", "9223372036854775807"][..]),
        (Type::Float64, &["2.50", "0.0", "1e300", "0.30000000000000004"]),
        (Type::ANY_DECIMAL, &["9223372036854775809", "0.10000000000000000001", "1e999", "1e-999"]),
    ] {
        numbers.iter().for_each(|number| assert_eq!(inferred(number), kind, "{number}"));
    }
    assert_eq!(inferred("[1, null, 2.5]"), Type::Array(Schema::new(Type::Float64)));
    for mixed in ["[2.5, 9007199254740993]", "[9007199254740993, 2.5]"] {
        assert_eq!(inferred(mixed), Type::Array(Schema::new(Type::ANY_DECIMAL)), "{mixed}");
    }
}

#[test]
fn a_value_of_another_kind_is_rejected_with_its_path() {
    let first = Schema::unknown().fit(&json(r#"{"to": {"zip": 1}, "note": null}"#)).unwrap();
    assert!(!first.is_complete());
    assert!(first.fit(&json(r#"{"note": "a"}"#)).unwrap().is_complete());
    let error = first.fit(&json(r#"{"to": {"zip": "x"}}"#)).unwrap_err();
    assert_eq!(error.to_string(), "the field `to.zip` is a string, and its type is a whole number");
    let deep = json(&format!("{}{}", "[".repeat(25), "]".repeat(25)));
    assert!(Schema::unknown().fit(&deep).unwrap_err().to_string().contains("24 levels"));
}

#[test]
fn untouched_and_moved_fields_keep_their_types_and_changed_ones_do_not() {
    let date = Schema::new(Type::Date);
    let schema = Schema::of_fields(["kept", "moved", "cut"].map(|name| (name, date.clone())));
    let old = json(r#"{"kept": "2026-01-31", "moved": "2026-01-30", "cut": "2026-01-29"}"#);
    let Json::Object(mut new) = old.clone() else { unreachable!() };
    let moved = new.remove("moved").unwrap();
    new.insert("there", moved);
    new.insert("cut", "2026");
    let expected = [("kept", date.clone()), ("cut", Schema::unknown().clone()), ("there", date)];
    assert_eq!(schema.after_change(&old, &new.into()), Schema::of_fields(expected));
}

#[test]
fn times_of_any_year_have_a_text() {
    let micros = Type::LocalTimestamp(TimeUnit::Micros);
    assert_eq!(micros.time_text(-63_517_780_800_000_000).unwrap(), "-0043-03-15T12:00:00");
    assert_eq!(micros.time_text(-1).unwrap(), "1969-12-31T23:59:59.999999");
    let millis = Type::Timestamp(TimeUnit::Millis);
    assert_eq!(millis.time_text(317_336_745_600_000).unwrap(), "+12026-01-01T00:00:00Z");
    assert_eq!(Type::Time(TimeUnit::Millis).time_text(86_400_000).unwrap(), "24:00:00");
    assert!(Type::Date.time_text(i64::MIN).is_some());
}

#[test]
fn the_stored_form_of_a_schema_stays_readable() {
    let stored = r#"{"type":{"struct":[["at",{"type":{"timestamp":"micros"},"required":true}],["n",{"type":{"decimal":{"precision":5,"scale":2}},"unchanged":true,"default":"1.50"}]]},"name":"shop.Order"}"#;
    let decimal = Schema::new(Type::Decimal { precision: Some(5), scale: Some(2) });
    let schema = Schema::of_fields([
        ("at", Schema::new(Type::Timestamp(TimeUnit::Micros)).required(true)),
        ("n", decimal.unchanged().with_default(&json("1.50"))),
    ]);
    let schema = schema.named("shop.Order");
    assert_eq!(serde_json::from_str::<Schema>(stored).unwrap(), schema);
    assert_eq!(serde_json::to_string(&schema).unwrap(), stored);
}
