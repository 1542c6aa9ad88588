//! The functions that an expression can call: jaq's, less those that reach outside the record,
//! and those that jaq leaves to the type of its values.

use jaq_core::data::HasLut;
use jaq_core::load::parse::Def;
use jaq_core::native::{Filter, Fun, bome, run, unary, v};
use jaq_core::{Cv, DataT, Lut, RunPtr};
use jaq_std::ValT as _;
use sha2::{Digest, Sha256};
use shardgate_api::json::{Json, Number};

use super::regex::Search;
use super::value::{Error, Val, ValR, compare, float};
use super::{meter, paths};

/// They read the environment or the time zone, write to the log, or end the process.
const OUTSIDE: [&str; 9] = [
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

/// jaq's definitions and functions that give way to ours.
const REPLACED: [&str; 11] = [
    "type",
    "nan",
    "infinite",
    "isnan",
    "join",
    "delpaths",
    "sub",
    "gsub",
    "matches",
    "split_",
    "split_matches",
];

pub(super) struct Metered;

impl DataT for Metered {
    type V<'a> = Val;
    type Data<'a> = Terms<'a>;
}

/// jaq asks for these before each term that it runs, which is where steps are counted.
#[derive(Clone)]
pub(super) struct Terms<'a>(pub &'a Lut<Metered>);

impl<'a> HasLut<'a, Metered> for Terms<'a> {
    fn lut(&self) -> &'a Lut<Metered> {
        meter::step();
        self.0
    }
}

fn is_kept(name: &str) -> bool {
    !OUTSIDE.contains(&name) && !REPLACED.contains(&name)
}

pub(super) fn definitions() -> impl Iterator<Item = Def> {
    let ours = jaq_core::load::parse(include_str!("library.jq"), |parser| parser.defs());
    let jaq = jaq_core::defs().chain(jaq_std::defs()).filter(|def| is_kept(def.name));
    jaq.chain(ours.expect("the tests run it"))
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
        ("contains", v(1), |cv| unary(cv, |whole, part| Ok(contains(&whole.0, &part.0).into()))),
        ("indices", v(1), |cv| unary(cv, indices)),
        ("join", v(1), |cv| unary(cv, join)),
        ("delpaths", v(1), |cv| unary(cv, delete_paths)),
        ("matches", v(2), |cv| bome(search(cv).and_then(|search| search.matches()))),
        ("split_", v(2), |cv| bome(search(cv).and_then(|search| search.split(false)))),
        ("split_groups", v(2), |cv| bome(search(cv).and_then(|search| search.split(true)))),
    ];
    jaq.chain(ours.map(run::<Metered>))
}

fn search(mut call: Cv<'_, Metered>) -> Result<Search, Error> {
    let flags = call.0.pop_var();
    Search::new(call.1, &call.0.pop_var(), &flags)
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
    let json = Json::parse(text.as_bytes()).map_err(Error::str)?;
    meter::allocate(super::program::memory(&json).map_err(Error::str)?);
    Ok(Val(json))
}

fn to_number(value: Val) -> ValR {
    if matches!(value.0, Json::Number(_)) {
        return Ok(value);
    }
    let text = value.text()?.trim();
    meter::allocate(text.len());
    // `007`, `+1` and `.5` are not JSON, but jq reads them.
    let loosely = || match text.parse::<i64>() {
        Ok(whole) => Some(Val(whole.into())),
        Err(_) => text.parse::<f64>().ok().filter(|float| float.is_finite()).map(Val::from),
    };
    let number = Number::parse(text).map(|number| Val(number.into())).or_else(loosely);
    number.ok_or_else(|| Error::str("a string holds no number"))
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
            (0.0..items.len() as f64).contains(&float(index))
        }
        _ => return Err(Error::index(container, key)),
    }))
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
        (Json::Null, _) => Ok(whole),
        (Json::String(whole), Json::String(part)) => {
            let places = whole.char_indices().enumerate().filter(|(_, (byte, _))| {
                meter::steps(1 + part.len() / 1024);
                !part.is_empty() && whole[*byte..].starts_with(&**part)
            });
            Ok(places.map(|(place, _)| Val::from(place)).collect())
        }
        (Json::Array(whole), part) => {
            let run = if let Json::Array(run) = part { run } else { std::slice::from_ref(part) };
            let is_at = |place: &usize| {
                let here = whole.get(*place..place + run.len()).filter(|here| !here.is_empty());
                here.is_some_and(|here| here.iter().zip(run).all(|(a, b)| compare(a, b).is_eq()))
            };
            Ok((0..whole.len()).filter(is_at).map(Val::from).collect())
        }
        _ => Err(Error::index(whole, part)),
    }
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
        joined.extend([if index > 0 { separator.text()? } else { "" }, item.text()?]);
        meter::borrow(joined.len());
    }
    Ok(joined.into())
}

fn delete_paths(value: Val, paths: Val) -> ValR {
    fn items(json: &Json) -> Result<&[Json], Error> {
        match json {
            Json::Array(items) => Ok(items),
            other => Err(Error::typ(Val(other.clone()), "an array")),
        }
    }
    let paths = items(&paths.0)?.iter().map(items).collect::<Result<Vec<_>, _>>()?;
    Ok(Val(paths::delete(value.0, &paths)?.unwrap_or_default()))
}
