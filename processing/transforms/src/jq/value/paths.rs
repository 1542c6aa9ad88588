//! Reads, updates and deletes the fields, items and slices of a value.

use std::mem::take;

use jaq_core::ValT as _;
use jaq_core::ValX;
use jaq_core::box_iter::{BoxIter, box_once};
use jaq_core::path::Opt;
use jaq_core::val::Range;
use jaq_std::ValT as _;
use shardgate_api::json::{Json, Number, Object};

use crate::jq::meter::{self, FIELD_BYTES, ITEM_BYTES};
use crate::jq::value::{Error, Val, ValR, compare, float, is_true, own_array, own_object};

/// Resolves `index` in an array of `length` items. The result may be past the end.
fn place(index: &Number, length: usize) -> Option<usize> {
    let index = float(index).trunc();
    let place = if index < 0.0 { index + length as f64 } else { index };
    (place >= 0.0).then_some(place as usize)
}

/// Resolves the bounds of a slice. A fractional bound is rounded outwards.
fn span(range: &Range<&Val>, length: usize) -> Result<std::ops::Range<usize>, Error> {
    let end = |end: Option<&Val>, default, round: fn(f64) -> f64| match end.map(|end| &end.0) {
        None | Some(Json::Null) => Ok(default),
        Some(Json::Number(index)) => Ok(match float(index) {
            index if index.is_nan() => default,
            index if index < 0.0 => round(index + length as f64) as usize,
            index => length.min(round(index) as usize),
        }),
        Some(other) => Err(Error::typ(Val(other.clone()), "the end of a slice")),
    };
    let start = end(range.start, 0, f64::floor)?;
    Ok(start..end(range.end, length, f64::ceil)?.max(start))
}

/// Returns the bounds of a slice, which a path represents as an object.
fn ends(slice: &Object) -> Option<(Val, Val)> {
    Some((Val(slice.get("start")?.clone()), Val(slice.get("end")?.clone())))
}

fn slice_span(slice: &Object, length: usize) -> Result<std::ops::Range<usize>, Error> {
    let (start, end) = ends(slice).ok_or_else(|| Error::str("a slice needs a start and an end"))?;
    span(&(Some(&start)..Some(&end)), length)
}

pub(crate) fn items(json: &Json) -> Result<&[Json], Error> {
    match json {
        Json::Array(items) => Ok(items),
        other => Err(Error::typ(Val(other.clone()), "an array")),
    }
}

/// Whether `key` names one field or item.
pub(crate) fn is_single(key: &Json) -> bool {
    match key {
        Json::Number(index) => index.as_i64().is_some(),
        _ => key.as_str().is_some(),
    }
}

/// Returns the indexes at which `run` occurs as a subsequence of adjacent items in `whole`.
pub(crate) fn indexes_of(run: &[Json], whole: &[Json]) -> Val {
    let is_at = |place: &usize| {
        let here = whole.get(*place..place + run.len()).filter(|here| !here.is_empty());
        here.is_some_and(|here| here.iter().zip(run).all(|(a, b)| compare(a, b).is_eq()))
    };
    (0..whole.len()).filter(is_at).map(Val::from).collect()
}

fn not_iterable(value: Val) -> Error {
    Error::typ(value, "an array or an object")
}

impl jaq_core::ValT for Val {
    fn from_num(text: &str) -> ValR {
        let number = Number::parse(text).map(|number| Self(number.into()));
        number.map_or_else(|| text.parse::<f64>().map(Self::from).map_err(Error::str), Ok)
    }

    fn from_map<I: IntoIterator<Item = (Self, Self)>>(fields: I) -> ValR {
        meter::allocate(FIELD_BYTES);
        let fields = fields.into_iter().map(|(name, value)| {
            meter::allocate(FIELD_BYTES);
            let name = name.text().map_err(|_| Error::typ(name.clone(), "an object's key"))?;
            Ok((name.clone(), value.0))
        });
        fields.collect::<Result<Object, Error>>().map(|object| Self(object.into()))
    }

    fn key_values(self) -> BoxIter<'static, Result<(Self, Self), Error>> {
        let length = match &self.0 {
            Json::Array(items) => items.len(),
            Json::Object(fields) => fields.len(),
            _ => return box_once(Err(not_iterable(self))),
        };
        Box::new((0..length).filter_map(move |index| {
            meter::step();
            let (key, value) = match &self.0 {
                Json::Array(items) => (index.into(), items.get(index)?),
                Json::Object(fields) => {
                    fields.at(index).map(|(name, v)| (Self(name.clone().into()), v))?
                }
                _ => return None,
            };
            Some(Ok((key, Self(value.clone()))))
        }))
    }

    fn values(self) -> Box<dyn Iterator<Item = ValR>> {
        Box::new(self.key_values().map(|field| field.map(|(_, value)| value)))
    }

    fn index(self, index: &Self) -> ValR {
        let found = match (&self.0, &index.0) {
            (Json::Null, Json::String(_) | Json::Number(_) | Json::Object(_)) => None,
            (Json::Array(whole), Json::Array(run)) => return Ok(indexes_of(run, whole)),
            (Json::Object(fields), Json::String(name)) => fields.get(name),
            (Json::Array(items), Json::Number(index)) => {
                place(index, items.len()).and_then(|at| items.get(at))
            }
            (_, Json::Object(slice)) if let Some((start, end)) = ends(slice) => {
                return self.range(Some(&start)..Some(&end));
            }
            _ => return Err(Error::index(self, index.clone())),
        };
        Ok(Self(found.cloned().unwrap_or_default()))
    }

    fn range(self, range: Range<&Self>) -> ValR {
        match &self.0 {
            Json::Null => Ok(self),
            Json::Array(items) => {
                Ok(items[span(&range, items.len())?].iter().cloned().map(Self).collect())
            }
            Json::String(text) => {
                meter::scan(text.len() * 4);
                let span = span(&range, text.chars().count())?;
                let byte = |chars| text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at);
                Ok(self.as_sub_str(text[byte(span.start)..byte(span.end)].as_bytes()))
            }
            _ => Err(Error::typ(self, "an array or a string")),
        }
    }

    fn map_values<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        opt: Opt,
        update: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        meter::step();
        match &self.0 {
            Json::Array(items) => {
                items.iter().filter_map(|item| update(Self(item.clone())).next()).collect()
            }
            Json::Object(fields) => {
                meter::allocate(fields.len() * FIELD_BYTES);
                let fields = fields.iter().filter_map(|(name, value)| {
                    Some(update(Self(value.clone())).next()?.map(|value| (name.clone(), value.0)))
                });
                fields.collect::<Result<Object, _>>().map(|object| Self(object.into()))
            }
            _ => opt.fail(self, |value| not_iterable(value).into()),
        }
    }

    fn map_index<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        index: &Self,
        _: Opt,
        update: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        change(self, &index.0, |old| update(old).next().expect("`rewrite` ensures one output"))
    }

    fn map_range<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        _: Range<&Self>,
        _: Opt,
        _: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        unreachable!("`rewrite` leaves jaq no update of a slice")
    }

    fn as_bool(&self) -> bool {
        is_true(&self.0)
    }

    fn into_string(self) -> Self {
        if self.is_utf8_str() { self } else { self.to_json() }
    }
}

pub(crate) fn get(value: Val, path: &[Json]) -> ValR {
    meter::steps(path.len());
    path.iter().try_fold(value, |value, key| value.index(&Val(key.clone())))
}

pub(crate) fn set(value: Val, path: &[Json], new: Val) -> ValR {
    match path.split_first() {
        None => Ok(new),
        Some((key, rest)) => change(value, key, |old| set(old, rest, new)),
    }
}

/// Replaces what `key` names in `value`. A null becomes the container that the key needs.
fn change<E: From<Error>>(
    value: Val,
    key: &Json,
    update: impl FnOnce(Val) -> Result<Val, E>,
) -> Result<Val, E> {
    meter::step();
    let container = match (value.0, key) {
        (Json::Null, Json::String(_)) => Object::default().into(),
        (Json::Null, Json::Number(_)) => Vec::new().into(),
        (Json::Null, Json::Object(slice)) => {
            let new = update(Val::default())?;
            slice_span(slice, 0)?;
            new.items()?;
            return Ok(new);
        }
        (other, _) => other,
    };
    match (container, key) {
        (Json::Object(mut fields), Json::String(name)) => {
            match own_object(&mut fields).get_mut(name) {
                Some(field) => *field = update(Val(take(field)))?.0,
                None => {
                    meter::allocate(FIELD_BYTES);
                    fields.insert(name.clone(), update(Val::default())?.0);
                }
            }
            Ok(Val(fields.into()))
        }
        (Json::Array(mut array), Json::Number(index)) => {
            let at = place(index, array.len())
                .ok_or_else(|| Error::str("an index is before the start of its array"))?;
            let items = own_array(&mut array);
            let new = update(Val(items.get_mut(at).map(take).unwrap_or_default()))?;
            meter::allocate(
                at.saturating_add(1).saturating_sub(items.len()).saturating_mul(ITEM_BYTES),
            );
            items.resize(items.len().max(at + 1), Json::Null);
            items[at] = new.0;
            Ok(Val(array.into()))
        }
        (Json::Array(items), Json::Object(slice)) => {
            let span = slice_span(slice, items.len())?;
            let middle = update(items[span.clone()].iter().cloned().map(Val).collect())?;
            let all = items[..span.start].iter().chain(middle.items()?).chain(&items[span.end..]);
            Ok(all.cloned().map(Val).collect())
        }
        (other, _) => Err(Error::index(Val(other), Val(key.clone())).into()),
    }
}

/// Deletes all `paths` at once, so that one deletion does not shift the index of another. A path
/// that does not exist is ignored.
pub(crate) fn delete(value: Val, mut paths: Vec<&[Json]>) -> ValR {
    paths.sort_by(|left, right| {
        let mut orders = left.iter().zip(*right).map(|(left, right)| compare(left, right));
        orders.find(|order| order.is_ne()).unwrap_or(left.len().cmp(&right.len()))
    });
    match paths.first() {
        None => Ok(value),
        Some([]) => Ok(Val::default()),
        Some(_) => delete_sorted(value, &paths, 0),
    }
}

/// Each of the `paths` has more than `depth` keys, and its first `depth` keys lead to `value`.
fn delete_sorted(mut value: Val, paths: &[&[Json]], depth: usize) -> ValR {
    meter::step();
    let mut keys = Vec::new();
    for group in paths.chunk_by(|left, right| compare(&left[depth], &right[depth]).is_eq()) {
        let key = &group[0][depth];
        if group[0].len() == depth + 1 {
            keys.push(key);
        } else if !matches!(value.clone().index(&Val(key.clone()))?.0, Json::Null) {
            value = change(value, key, |inner| delete_sorted(inner, group, depth + 1))?;
        }
    }
    if keys.is_empty() { Ok(value) } else { delete_keys(value, &keys) }
}

/// The `keys` must be sorted.
fn delete_keys(value: Val, keys: &[&Json]) -> ValR {
    let mismatch = |key: &Json| Err(Error::index(value.clone(), Val(key.clone())));
    match &value.0 {
        Json::Null => Ok(value),
        Json::Object(fields) => {
            if let Some(key) = keys.iter().find(|key| key.as_str().is_none()) {
                return mismatch(key);
            }
            meter::allocate(fields.len() * FIELD_BYTES);
            let kept = fields.iter().filter(|(name, _)| {
                keys.binary_search_by(|key| key.as_str().cmp(&Some(&***name))).is_err()
            });
            Ok(Val(Json::Object(kept.map(|(name, field)| (name.clone(), field.clone())).collect())))
        }
        Json::Array(items) => {
            meter::scan(items.len());
            let mut is_kept = vec![true; items.len()];
            for key in keys {
                let span = match key {
                    // jq counts such an index from the end, where it selects no item.
                    Json::Number(index) if float(index) < 0.0 && float(index) > -1.0 => continue,
                    Json::Number(index) => match place(index, items.len()) {
                        Some(at) if at < items.len() => at..at + 1,
                        _ => continue,
                    },
                    Json::Object(slice) => slice_span(slice, items.len())?,
                    _ => return mismatch(key),
                };
                meter::scan(span.len());
                is_kept[span].fill(false);
            }
            let kept = items.iter().zip(is_kept).filter(|(_, is_kept)| *is_kept);
            Ok(kept.map(|(item, _)| Val(item.clone())).collect())
        }
        _ => mismatch(keys[0]),
    }
}
