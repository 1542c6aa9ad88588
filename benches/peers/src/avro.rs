//! The Avro schema and bytes of a JSON value whose lists each have one type.

use serde_json::{Value, json};

pub fn schema(name: &str, value: &Value) -> Value {
    match value {
        Value::Null => "null".into(),
        Value::Bool(_) => "boolean".into(),
        Value::Number(number) => if number.is_f64() { "double" } else { "long" }.into(),
        Value::String(_) => "string".into(),
        Value::Array(items) => json!({ "type": "array", "items": schema(name, &items[0]) }),
        Value::Object(fields) => {
            let field =
                |(name, value): (&String, _)| json!({ "name": name, "type": schema(name, value) });
            json!({ "type": "record", "name": name, "fields": fields.iter().map(field).collect::<Value>() })
        }
    }
}

pub fn framed(id: u32, value: &Value) -> Vec<u8> {
    [&[0][..], &id.to_be_bytes(), &bytes(value)].concat()
}

fn bytes(value: &Value) -> Vec<u8> {
    match value {
        Value::Null => Vec::new(),
        Value::Bool(flag) => vec![u8::from(*flag)],
        Value::Number(number) => match number.as_u64() {
            Some(whole) => count(whole as usize),
            None => number.as_f64().unwrap().to_le_bytes().into(),
        },
        Value::String(text) => [&count(text.len()), text.as_bytes()].concat(),
        Value::Array(items) => {
            [count(items.len()), items.iter().flat_map(bytes).collect(), vec![0]].concat()
        }
        Value::Object(fields) => fields.values().flat_map(bytes).collect(),
    }
}

fn count(number: usize) -> Vec<u8> {
    let rests = std::iter::successors(Some(2 * number), |rest| (*rest > 0x7f).then_some(rest >> 7));
    rests.map(|rest| rest as u8 & 0x7f | u8::from(rest > 0x7f) << 7).collect()
}
