//! Converts Debezium's geometric types to the text that PostgreSQL and PostGIS read.

use shardgate_api::json::Json;

use super::logical::{bytes, whole};

/// In extended WKB, this bit of the type says that an SRID follows.
const HAS_SRID: u32 = 0x2000_0000;

fn coordinate(json: &Json, name: &str) -> Option<String> {
    match json.get(name)? {
        Json::Number(number) => Some(number.as_f64().to_string()),
        other => other.as_str().map(Into::into),
    }
}

/// `(x,y)`, unless the point has a spatial reference system.
pub(super) fn point(json: &Json) -> Option<Json> {
    if json.get("srid").and_then(whole).is_some() {
        return extended_wkb(json);
    }
    Some(format!("({},{})", coordinate(json, "x")?, coordinate(json, "y")?).into())
}

pub(super) fn circle(json: &Json) -> Option<Json> {
    Some(
        format!("<{},{}>", point(json.get("center")?)?.as_str()?, coordinate(json, "radius")?)
            .into(),
    )
}

pub(super) fn line(json: &Json) -> Option<Json> {
    let [a, b, c] = ["a", "b", "c"].map(|name| coordinate(json, name));
    Some(format!("{{{},{},{}}}", a?, b?, c?).into())
}

/// The well-known binary with the SRID, in hexadecimal digits.
pub(super) fn extended_wkb(json: &Json) -> Option<Json> {
    let mut wkb = bytes(json.get("wkb")?)?;
    let [order, a, b, c, d, ..] = wkb[..] else { return None };
    let in_order =
        |number: u32| if order == 0 { number.to_be_bytes() } else { number.to_le_bytes() };
    let kind = if order == 0 {
        u32::from_be_bytes([a, b, c, d])
    } else {
        u32::from_le_bytes([a, b, c, d])
    };
    if let Some(srid) = json.get("srid").and_then(whole).filter(|_| kind & HAS_SRID == 0) {
        wkb.splice(1..5, [in_order(kind | HAS_SRID), in_order(srid.try_into().ok()?)].concat());
    }
    Some(wkb.iter().map(|byte| format!("{byte:02X}")).collect::<String>().into())
}
