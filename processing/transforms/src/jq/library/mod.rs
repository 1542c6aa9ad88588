//! The functions that an expression can call.
//!
//! These are jaq's functions, except those that access anything outside the record. This module
//! adds the functions that jaq leaves to the value type, and replaces those that differ from jq.

mod control;
mod formats;
mod math;
pub(super) mod patterns;
mod regex;
mod update;

use std::cmp::Ordering;
use std::sync::LazyLock;

use jaq_core::data::HasLut;
use jaq_core::load::parse::Def;
use jaq_core::native::{Filter, Fun, bome, run, unary, v};
use jaq_core::{DataT, Lut, RunPtr};
use jaq_std::ValT as _;
use sha2::{Digest, Sha256};
use shardgate_api::json::{Json, Number};

use crate::jq::meter;
use crate::jq::syntax::rewrite::rewrite;
use crate::jq::value::paths;
use crate::jq::value::{Error, Val, ValR, compare, float};

/// Functions that are removed because they read the environment or the time zone, write to the log,
/// or end the process.
const FORBIDDEN: [&str; 9] = [
    "env",
    "localtime",
    "strflocaltime",
    "debug",
    "debug_empty",
    "stderr",
    "stderr_empty",
    "halt",
    "halt_error",
];

/// jaq's definitions and functions that ours replace.
const REPLACED: [&str; 23] = [
    "type",
    "nan",
    "infinite",
    "isnan",
    "join",
    "implode",
    "path",
    "getpath",
    "delpaths",
    "walk",
    "pick",
    "test",
    "match",
    "capture",
    "capture_of_match",
    "scan",
    "scan_",
    "splits",
    "sub",
    "gsub",
    "matches",
    "split_",
    "split_matches",
];

/// The functions that take two numbers. jq loops over their second argument first.
const BINARY: [&str; 17] = [
    "atan2",
    "copysign",
    "drem",
    "fdim",
    "fmax",
    "fmin",
    "fmod",
    "hypot",
    "jn",
    "ldexp",
    "nextafter",
    "nexttoward",
    "pow",
    "remainder",
    "scalb",
    "scalbln",
    "yn",
];

static SOURCE: LazyLock<String> = LazyLock::new(|| {
    let swapped = BINARY.iter().map(|name| {
        format!("def _swapped($b; $a): {name}($a; $b); def {name}(a; b): _swapped(b; a);")
    });
    let fma = "def _swapped($c; $b; $a): fma($a; $b; $c); def fma(a; b; c): _swapped(c; b; a);";
    swapped.chain([fma, include_str!("definitions.jq")].map(String::from)).collect()
});

pub(super) struct Metered;

impl DataT for Metered {
    type V<'a> = Val;
    type Data<'a> = Terms<'a>;
}

/// The compiled terms. jaq requests them before it runs each term, so steps are counted here.
#[derive(Clone)]
pub(super) struct Terms<'a>(pub &'a Lut<Metered>);

impl<'a> HasLut<'a, Metered> for Terms<'a> {
    fn lut(&self) -> &'a Lut<Metered> {
        meter::step();
        self.0
    }
}

fn is_kept(name: &str) -> bool {
    !FORBIDDEN.contains(&name) && !REPLACED.contains(&name)
}

pub(super) fn definitions<'s>() -> Vec<Def<&'s str>> {
    let ours = jaq_core::load::parse(&SOURCE, |parser| parser.defs());
    let jaq = jaq_core::defs().chain(jaq_std::defs());
    let jaq = jaq.filter(|def| is_kept(def.name) && (def.name, def.args.len()) != ("split", 2));
    let mut all: Vec<_> = jaq.chain(ours.expect("the built-in definitions are valid")).collect();
    all.iter_mut().for_each(|def| rewrite(&mut def.body));
    all
}

pub(super) fn functions() -> impl Iterator<Item = Fun<Metered>> {
    let jaq = jaq_core::funs().chain(jaq_std::funs()).filter(|fun| is_kept(fun.0));
    let ours: [Filter<RunPtr<Metered>>; _] = [
        ("type", v(0), |cv| {
            let name = cv.1.0.kind().rsplit(' ').next().unwrap_or_default();
            bome(Ok(Val(name.into())))
        }),
        ("nan", v(0), |_| bome(Ok(f64::NAN.into()))),
        ("infinite", v(0), |_| bome(Ok(f64::INFINITY.into()))),
        ("isnan", v(0), |cv| bome(Ok(cv.1.as_f64().is_some_and(f64::is_nan).into()))),
        ("length", v(0), |cv| bome(length(cv.1))),
        ("tojson", v(0), |cv| bome(Ok(cv.1.to_json()))),
        ("fromjson", v(0), |cv| bome(from_json(&cv.1))),
        ("tonumber", v(0), |cv| bome(to_number(cv.1))),
        ("sha256", v(0), |cv| bome(sha256(&cv.1))),
        ("has", v(1), |cv| unary(cv, has)),
        ("contains", v(1), |cv| unary(cv, contains_same_type)),
        ("indices", v(1), |cv| unary(cv, indices)),
        ("join", v(1), |cv| unary(cv, join)),
        ("bsearch", v(1), |cv| unary(cv, binary_search)),
        ("implode", v(0), |cv| bome(formats::implode(&cv.1))),
        ("_decode_base64", v(0), |cv| bome(formats::decode_base64(&cv.1))),
        ("_decode_uri", v(0), |cv| bome(formats::decode_uri(&cv.1))),
        ("_refuse_count", v(0), |_| meter::stop("a count that is not a number is not supported")),
    ];
    let ours = ours.into_iter().chain(math::functions()).chain(regex::functions());
    // If two functions have the same name, the first one is used.
    ours.map(run::<Metered>).chain(update::functions()).chain(control::functions()).chain(jaq)
}

fn length(value: Val) -> ValR {
    Ok(match &value.0 {
        Json::Null => 0_usize.into(),
        Json::Number(number) if float(number) < 0.0 => return -value,
        Json::Number(_) => value,
        Json::String(text) => {
            meter::scan(text.len());
            text.chars().count().into()
        }
        Json::Array(items) => items.len().into(),
        Json::Object(fields) => fields.len().into(),
        Json::Bool(_) => return Err(Error::str("a boolean has no length")),
    })
}

fn from_json(text: &Val) -> ValR {
    let text = text.text()?;
    meter::scan(text.len() * 8);
    let json = match Json::parse(text.as_bytes()) {
        Ok(json) => json,
        Err(error) => {
            let word = text.trim_matches([' ', '\t', '\r', '\n']);
            return loose_number(word).ok_or_else(|| Error::str(error));
        }
    };
    meter::allocate(crate::jq::program::memory(&json).map_err(Error::str)?);
    Ok(Val(json))
}

fn to_number(value: Val) -> ValR {
    if matches!(value.0, Json::Number(_)) {
        return Ok(value);
    }
    let text = value.text()?;
    meter::allocate(text.len());
    let number = Number::parse(text).filter(|_| text.trim().len() == text.len());
    number
        .map(|number| Val(number.into()))
        .or_else(|| loose_number(text))
        .ok_or_else(|| Error::str("a string is not a valid number"))
}

/// `007`, `+1`, `.5`, `nan` and `Infinity` are not JSON, but jq reads them.
fn loose_number(text: &str) -> Option<Val> {
    match text.parse::<i64>() {
        Ok(whole) => Some(Val(whole.into())),
        Err(_) => text.parse::<f64>().ok().map(Val::from),
    }
}

fn sha256(text: &Val) -> ValR {
    let text = text.text()?;
    meter::scan(text.len() * 4);
    Ok(Sha256::digest(text.as_bytes())
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect::<String>()
        .into())
}

fn has(container: Val, key: Val) -> ValR {
    Ok(Val::from(match (&container.0, &key.0) {
        (Json::Null, _) => false,
        (Json::Object(fields), Json::String(name)) => fields.get(name).is_some(),
        (Json::Array(items), Json::Number(index)) => {
            (0.0..items.len() as f64).contains(&float(index).trunc())
        }
        _ => return Err(Error::index(container, key)),
    }))
}

/// jq treats `true` and `false` as two different types here.
fn contains_same_type(whole: Val, part: Val) -> ValR {
    match (&whole.0, &part.0) {
        (Json::Bool(left), Json::Bool(right)) if left == right => Ok(true.into()),
        (left, right) if left.kind() == right.kind() && !matches!(left, Json::Bool(_)) => {
            Ok(contains(left, right).into())
        }
        _ => Err(Error::str(format_args!("cannot check whether {whole} contains {part}"))),
    }
}

fn contains(whole: &Json, part: &Json) -> bool {
    meter::step();
    match (whole, part) {
        (Json::String(whole), Json::String(part)) => {
            meter::scan(whole.len());
            whole.contains(&**part)
        }
        (Json::Array(whole), Json::Array(part)) => {
            part.iter().all(|part| whole.iter().any(|item| contains(item, part)))
        }
        (Json::Object(whole), Json::Object(part)) => part
            .iter()
            .all(|(name, part)| whole.get(name).is_some_and(|field| contains(field, part))),
        _ => compare(whole, part).is_eq(),
    }
}

fn indices(whole: Val, part: Val) -> ValR {
    match (&whole.0, &part.0) {
        (Json::String(whole), Json::String(part)) => {
            let places = whole.char_indices().enumerate().filter(|(_, (byte, _))| {
                meter::steps(1 + part.len() / 1024);
                !part.is_empty() && whole[*byte..].starts_with(&**part)
            });
            Ok(places.map(|(place, _)| Val::from(place)).collect())
        }
        (Json::Array(whole), part) => {
            let run = if let Json::Array(run) = part { run } else { std::slice::from_ref(part) };
            Ok(paths::indexes_of(run, whole))
        }
        _ => jaq_core::ValT::index(whole, &part),
    }
}

/// Returns the index of `target`. If it is missing, returns -1 minus the index at which it would be
/// inserted.
fn binary_search(sorted: Val, target: Val) -> ValR {
    let items = sorted.items()?;
    let (mut start, mut end) = (0, items.len());
    while start < end {
        let middle = start.midpoint(end);
        match compare(&target.0, &items[middle]) {
            Ordering::Equal => return Ok(middle.into()),
            Ordering::Less => end = middle,
            Ordering::Greater => start = middle + 1,
        }
    }
    Ok((-1 - start as isize).into())
}

fn join(items: Val, separator: Val) -> ValR {
    let mut joined = String::new();
    for (index, item) in jaq_core::ValT::values(items).enumerate() {
        let item = match item? {
            Val(Json::Null) => Val("".into()),
            item @ Val(Json::Array(_) | Json::Object(_)) => {
                return Err(Error::typ(item, "a string"));
            }
            item => jaq_core::ValT::into_string(item),
        };
        let is_separated = index > 0 && !matches!(separator.0, Json::Null);
        joined.extend([if is_separated { separator.text()? } else { "" }, item.text()?]);
        meter::borrow(joined.len());
    }
    Ok(joined.into())
}
