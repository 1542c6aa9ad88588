use bytes::Bytes;

use super::*;

fn parse(text: impl AsRef<[u8]>) -> Result<Json, String> {
    Json::parse(&Bytes::copy_from_slice(text.as_ref())).map_err(|error| error.to_string())
}

#[test]
fn key_order_and_digits_survive() {
    let text =
        r#"{"z":[1.10,-0,1E+400,123456789012345678901234567890,-7],"a":{"":"é\"\n"},"m":null}"#;
    assert_eq!(parse(text).unwrap().to_string(), text);
}

#[test]
fn json_as_people_save_it_is_read() {
    let json =
        parse("\u{feff}{\r\n\t\"a\" : \"\\u00e9\\ud83d\\ude00\",\r\n \"b\": 1, \"b\": true }\r\n");
    assert_eq!(json.unwrap().to_string(), r#"{"a":"é😀","b":true}"#);
}

#[test]
fn what_is_not_json_is_rejected_with_its_place_and_without_its_text() {
    for (text, cause) in [
        (&b""[..], "byte 0: expected a value"),
        (b"{\"secret\":1,}", "byte 12: expected a key"),
        (b"[1 2]", "expected a comma"),
        (b"{} {}", "more follows"),
        (b"01", "more follows"),
        (b"1.", "expected a digit"),
        (b"NaN", "expected a value"),
        (b"\"secret", "not closed"),
        (b"\"\\x\"", "bad escape"),
        (b"\"secret\xff\"", "invalid UTF-8 at byte 7"),
        (b"\x1f\x8b\x08", "looks like gzip"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn depth_and_memory_are_limited() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let deepest = parse(nested(128)).unwrap();
    assert_eq!(deepest.to_string(), nested(128));
    assert!(deepest.memory_size().is_ok());
    assert!(parse(nested(129)).unwrap_err().contains("128 levels"));
    assert!(parse("{\"a\":".repeat(1 << 20)).unwrap_err().contains("128 levels"));
    assert!(parse(format!("[{}0]", "0,".repeat(1 << 20))).unwrap_err().contains("32MiB"));
}

#[test]
fn a_value_built_past_the_limits_is_rejected_and_dropped() {
    let deep = (0..200_000).fold(Json::Null, |inner, _| vec![inner].into());
    let wide =
        (0..100).fold(Json::from("x".repeat(999)), |half, _| vec![half.clone(), half].into());
    for json in [deep, wide] {
        assert!(json.memory_size().is_err() && json.to_bytes().is_err());
    }
}

#[test]
fn changing_a_clone_leaves_the_original() {
    let Json::Object(original) = parse(r#"{"a":1,"b":2,"c":3}"#).unwrap() else { panic!() };
    let mut clone = original.clone();
    clone.remove("a");
    clone.insert("b", "x");
    assert_eq!(Json::from(clone).to_string(), r#"{"b":"x","c":3}"#);
    assert_eq!(Json::from(original).to_string(), r#"{"a":1,"b":2,"c":3}"#);
}

#[test]
fn any_character_at_any_place_of_a_string_is_read_and_written_as_serde_json_does() {
    for (special, place) in ('\0'..'\u{100}').flat_map(|c| (0..18).map(move |place| (c, place))) {
        let text = format!("{}{special}é", "x".repeat(place));
        let written = serde_json::to_string(&text).unwrap();
        assert_eq!(Json::from(&*text).to_string(), written);
        assert_eq!(parse(&written).unwrap().as_str(), Some(&*text));
        assert_eq!(parse(format!("\"{text}\"")).is_ok(), written.len() == text.len() + 2);
    }
}

#[test]
fn an_object_keeps_its_order_as_it_grows() {
    let mut object = Object::default();
    (0..60).rev().for_each(|n: i64| object.insert((n / 2).to_string(), n));
    assert_eq!((object.remove("29"), object.get("3")), (Some(58.into()), Some(&6.into())));
    assert!(object.iter().map(|(name, _)| name.parse::<i64>().unwrap()).eq((0..29).rev()));
}

#[test]
fn half_a_surrogate_pair_is_a_replacement_character() {
    let json = parse(r#"["a\ud83d\"\ud83d\ude00\\ud83d\ude00", 1]"#).unwrap();
    assert_eq!(json.to_string(), r#"["a�\"😀\\ud83d�",1]"#);
}

/// Compares the lazy parse of `text` with the full parse, in everything that a user can see.
fn assert_lazy_parse_agrees(text: &[u8]) {
    let bytes = Bytes::copy_from_slice(text);
    let describe = |json: Result<Json>| {
        let json = json.map_err(|error| error.to_string())?;
        let nested = Json::from(vec![json.clone()]);
        Ok::<_, String>((json.to_string(), json.memory_size().ok(), nested.to_string(), json))
    };
    let lazy = describe(Json::parse_lazily(&bytes).map(|(json, _)| json));
    assert_eq!(lazy, describe(Json::parse(&bytes)), "{}", text.escape_ascii());
}

#[test]
fn a_lazy_parse_accepts_rejects_and_writes_the_same_as_a_full_parse() {
    let text = concat!(
        r#"{"a":[0,-0,-12,1.50,2e+3,9223372036854775807,9223372036854775808,true,false,null],"#,
        r#""b": { "x y" : [ ] ,"z":{},"y":{"z":"é ]"}},"c":["\u0041\/"]}"#
    );
    for at in 0..text.len() {
        let (before, after) = text.as_bytes().split_at(at);
        assert_lazy_parse_agrees(before);
        assert_lazy_parse_agrees(&[before, &after[1..]].concat());
        for byte in b"\"\\,:[]{} \t\n\x0c\x0001-+.eEzy" {
            assert_lazy_parse_agrees(&[before, &[*byte], after].concat());
            assert_lazy_parse_agrees(&[before, &[*byte], &after[1..]].concat());
        }
    }
    for depth in 126..=130 {
        assert_lazy_parse_agrees(("[".repeat(depth) + &"]".repeat(depth)).as_bytes());
    }
}

#[test]
fn a_nested_value_stays_text_until_it_is_changed() {
    let text = Bytes::from(r#"{"a":{"b":1},"c":[{"d":2,"d":3}]}"#);
    let (Json::Object(mut object), true) = Json::parse_lazily(&text).unwrap() else { panic!() };
    let original = Json::from(object.clone());
    let Some(Json::Object(inner)) = object.get_mut("a") else { panic!() };
    assert!(inner.get("b").is_some() && inner.unparsed().is_some());
    inner.insert("b", "x");
    assert_eq!(Json::from(object).to_string(), r#"{"a":{"b":"x"},"c":[{"d":3}]}"#);
    assert_eq!(original.to_string(), r#"{"a":{"b":1},"c":[{"d":3}]}"#);
}
