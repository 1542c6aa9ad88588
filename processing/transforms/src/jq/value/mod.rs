//! The API's JSON as a jaq value, with its conversions, ordering and formatting.

mod arithmetic;
pub(super) mod paths;

use std::cmp::Ordering;
use std::fmt;

use jaq_core::val::Range;
use shardgate_api::json::{Array, Json, Number, Object, Text};

use crate::jq::meter::{self, FIELD_BYTES, ITEM_BYTES};

#[derive(Clone, Debug, Default)]
pub(super) struct Val(pub Json);

pub(super) type Error = jaq_core::Error<Val>;
pub(super) type ValR = Result<Val, Error>;

/// Above this value, floats cannot represent every integer.
const EXACT: f64 = (1_u64 << 53) as f64;

pub(super) fn is_true(json: &Json) -> bool {
    !matches!(json, Json::Null | Json::Bool(false))
}

/// Returns the array for mutation, and charges for the copy that this may need.
pub(super) fn own_array(array: &mut Array) -> &mut Vec<Json> {
    meter::allocate(if array.is_shared() { array.len() * ITEM_BYTES } else { 0 });
    array
}

/// Returns the object for mutation, and charges for the copy that this may need.
pub(super) fn own_object(object: &mut Object) -> &mut Object {
    meter::allocate(if object.is_shared() { object.len() * FIELD_BYTES } else { 0 });
    object
}

impl Val {
    pub(super) fn text(&self) -> Result<&Text, Error> {
        match &self.0 {
            Json::String(text) => Ok(text),
            _ => Err(Error::typ(self.clone(), "a string")),
        }
    }

    pub(super) fn items(&self) -> Result<&[Json], Error> {
        paths::items(&self.0)
    }

    pub(super) fn to_json(&self) -> Self {
        let bytes = self.0.to_bytes().unwrap_or_else(|error| meter::stop(error.to_string()));
        let text = String::from_utf8_lossy(&bytes);
        // jq also escapes the control character DEL.
        if text.contains('\x7F') { text.replace('\x7F', r"\u007f") } else { text.into_owned() }
            .into()
    }
}

/// jaq builds its error messages with this, so the output must not quote record data.
impl fmt::Display for Val {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.kind())
    }
}

impl From<bool> for Val {
    fn from(flag: bool) -> Self {
        Self(flag.into())
    }
}

impl From<isize> for Val {
    fn from(whole: isize) -> Self {
        Self((whole as i64).into())
    }
}

impl From<usize> for Val {
    fn from(count: usize) -> Self {
        Self((count as i64).into())
    }
}

/// jq has only one number type, so 1.5 * 2 is 3.
impl From<f64> for Val {
    fn from(float: f64) -> Self {
        let is_whole = float.fract() == 0.0 && float.abs() <= EXACT;
        if is_whole {
            return Self((float as i64).into());
        }
        Self(spelled_as_in_jq(float).unwrap_or_else(|| float.into()).into())
    }
}

/// jq and Rust write very large and very small floats differently.
fn spelled_as_in_jq(float: f64) -> Option<Number> {
    if float.is_nan() || float.is_infinite() || (1e-4..EXACT).contains(&float.abs()) {
        return None;
    }
    meter::allocate(ITEM_BYTES);
    let shortest = format!("{float:e}");
    let (digits, exponent) = shortest.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    let count = digits.bytes().filter(u8::is_ascii_digit).count() as i32;
    // Where jq pads with zeros, these are the float's exact digits.
    let has_no_exponent = (0..count + 15).contains(&exponent);
    Number::parse(&if has_no_exponent {
        format!("{float:.0}")
    } else {
        format!("{digits}e{exponent:+03}")
    })
}

impl From<String> for Val {
    fn from(text: String) -> Self {
        meter::allocate(text.len());
        Self(text.into())
    }
}

impl From<Range<Self>> for Val {
    fn from(range: Range<Self>) -> Self {
        let ends = [("start", range.start), ("end", range.end)].into_iter();
        Self(Json::Object(
            ends.map(|(name, end)| (name.into(), end.unwrap_or_default().0)).collect(),
        ))
    }
}

impl FromIterator<Self> for Val {
    fn from_iter<I: IntoIterator<Item = Self>>(items: I) -> Self {
        meter::allocate(2 * ITEM_BYTES);
        let items = items.into_iter().map(|item| item.0).inspect(|_| meter::allocate(ITEM_BYTES));
        Self(items.collect::<Vec<_>>().into())
    }
}

impl PartialEq for Val {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Val {}

impl PartialOrd for Val {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Val {
    fn cmp(&self, other: &Self) -> Ordering {
        compare(&self.0, &other.0)
    }
}

pub(super) fn compare(left: &Json, right: &Json) -> Ordering {
    fn first_difference<'a>(pairs: impl Iterator<Item = (&'a Json, &'a Json)>) -> Ordering {
        let mut orders = pairs.map(|(left, right)| compare(left, right));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
    fn sorted(object: &Object) -> (Vec<&Text>, Vec<&Json>) {
        meter::steps(object.len());
        let mut fields: Vec<_> = object.iter().collect();
        fields.sort_unstable_by_key(|(name, _)| *name);
        fields.into_iter().unzip()
    }
    let rank = |json: &Json| match json {
        Json::Null => 0,
        Json::Bool(flag) => 1 + u8::from(*flag),
        Json::Number(_) => 3,
        Json::String(_) => 4,
        Json::Array(_) => 5,
        Json::Object(_) => 6,
    };
    meter::step();
    match (left, right) {
        (Json::Number(left), Json::Number(right)) => compare_numbers(left, right),
        (Json::String(left), Json::String(right)) => {
            meter::scan(left.len().min(right.len()));
            left.cmp(right)
        }
        (Json::Array(left), Json::Array(right)) => {
            first_difference(left.iter().zip(right.iter())).then(left.len().cmp(&right.len()))
        }
        (Json::Object(left), Json::Object(right)) if left.is_empty() || right.is_empty() => {
            left.len().cmp(&right.len())
        }
        (Json::Object(left), Json::Object(right)) => {
            let (left, right) = (sorted(left), sorted(right));
            left.0.cmp(&right.0).then_with(|| first_difference(left.1.into_iter().zip(right.1)))
        }
        _ => rank(left).cmp(&rank(right)),
    }
}

/// Compares integers of any length exactly, because ids can differ in digits that a float would
/// lose.
fn compare_numbers(left: &Number, right: &Number) -> Ordering {
    if let (Some(left), Some(right)) = (left.as_i64(), right.as_i64()) {
        return left.cmp(&right);
    }
    let digits = |number: &Number| {
        let digits =
            if is_integer(number) { number.to_string() } else { format!("{:.0}", number.as_f64()) };
        (digits.len(), digits)
    };
    let (near_left, near_right) = (float(left), float(right));
    match near_left.partial_cmp(&near_right) {
        // In jq, NaN is less than itself, which no order can express.
        None if near_left.is_nan() && near_right.is_nan() => {
            meter::stop("comparing NaN with NaN is not supported")
        }
        None => near_right.is_nan().cmp(&near_left.is_nan()),
        Some(Ordering::Equal) if near_left >= EXACT => digits(left).cmp(&digits(right)),
        Some(Ordering::Equal) if near_left <= -EXACT => digits(right).cmp(&digits(left)),
        Some(order) => order,
    }
}

/// Converts to a float, and charges for the length. A number can have millions of digits.
pub(super) fn float(number: &Number) -> f64 {
    meter::scan(number.as_written().map_or(0, str::len));
    number.as_f64()
}

fn is_integer(number: &Number) -> bool {
    number.as_i64().is_some()
        || number.as_written().is_some_and(|text| !text.contains(['.', 'e', 'E']))
}

impl jaq_std::ValT for Val {
    fn into_seq<S: FromIterator<Self>>(self) -> Result<S, Self> {
        let Json::Array(items) = &self.0 else { return Err(self) };
        meter::steps(items.len());
        Ok(items.iter().cloned().map(Self).collect())
    }

    fn is_int(&self) -> bool {
        matches!(&self.0, Json::Number(number) if is_integer(number)) || self.as_isize().is_some()
    }

    fn as_isize(&self) -> Option<isize> {
        let Json::Number(number) = &self.0 else { return None };
        let whole = || Some(float(number)).filter(|n| n.fract() == 0.0 && n.abs() <= EXACT);
        number.as_i64().or_else(|| whole().map(|whole| whole as i64))?.try_into().ok()
    }

    fn as_f64(&self) -> Option<f64> {
        let Json::Number(number) = &self.0 else { return None };
        Some(float(number))
    }

    fn is_utf8_str(&self) -> bool {
        self.0.as_str().is_some()
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        self.0.as_str().map(str::as_bytes)
    }

    fn as_sub_str(&self, sub: &[u8]) -> Self {
        meter::scan(sub.len());
        match (&self.0, str::from_utf8(sub)) {
            (Json::String(text), Ok(sub)) if !sub.is_empty() => Self(text.slice_ref(sub).into()),
            _ => Self::from_utf8_bytes(sub.to_vec()),
        }
    }

    fn from_utf8_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        String::from_utf8_lossy(bytes.as_ref()).into_owned().into()
    }
}
