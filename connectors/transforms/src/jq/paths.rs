//! Reading, updating and deleting what lies inside a value.

use std::collections::BTreeMap;
use std::mem::take;

use jaq_core::box_iter::{BoxIter, box_once};
use jaq_core::path::Opt;
use jaq_core::val::Range;
use jaq_core::{Exn, ValX};
use jaq_std::ValT as _;
use shardgate_api::json::{Json, Number, Object, Text};

use super::meter::{self, FIELD, ITEM};
use super::value::{Error, Val, ValR, float, is_true, own_array, own_object};

/// The place that `index` names among `length` items. It may lie past the end.
fn place(index: &Number, length: usize) -> Option<usize> {
    let index = float(index).floor();
    let place = if index < 0.0 { index + length as f64 } else { index };
    (place >= 0.0).then_some(place as usize)
}

fn span(range: &Range<&Val>, length: usize) -> Result<std::ops::Range<usize>, Error> {
    let end = |end: Option<&Val>, default| match end.map(|end| &end.0) {
        None | Some(Json::Null) => Ok(default),
        Some(Json::Number(index)) => Ok(place(index, length).unwrap_or(0).min(length)),
        Some(other) => Err(Error::typ(Val(other.clone()), "the end of a slice")),
    };
    let start = end(range.start, 0)?;
    Ok(start..end(range.end, length)?.max(start))
}

/// In a path, a slice is an object.
fn ends(slice: &Object) -> Option<(Val, Val)> {
    Some((Val(slice.get("start")?.clone()), Val(slice.get("end")?.clone())))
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
        meter::allocate(FIELD);
        let fields = fields.into_iter().map(|(name, value)| {
            meter::allocate(FIELD);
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
            (Json::Null, _) => None,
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
                meter::allocate(fields.len() * FIELD);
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
        opt: Opt,
        update: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        meter::step();
        let updated = |old: Option<Json>| update(Self(old.unwrap_or_default())).next().transpose();
        match (self.0, &index.0) {
            (Json::Null, Json::String(_)) => {
                Self(Object::default().into()).map_index(index, opt, update)
            }
            (Json::Null, Json::Number(_)) => Self(Vec::new().into()).map_index(index, opt, update),
            (Json::Object(mut fields), Json::String(name)) => {
                meter::allocate(FIELD);
                match updated(own_object(&mut fields).get_mut(name).map(take))? {
                    Some(new) => fields.insert(name.clone(), new.0),
                    None => drop(fields.remove(name)),
                }
                Ok(Self(fields.into()))
            }
            (Json::Array(mut array), Json::Number(index)) => {
                let at = place(index, array.len())
                    .ok_or_else(|| Error::str("an index lies before its array"))?;
                let items = own_array(&mut array);
                match updated(items.get_mut(at).map(take))? {
                    Some(new) => {
                        meter::allocate(
                            at.saturating_add(1).saturating_sub(items.len()).saturating_mul(ITEM),
                        );
                        items.resize(items.len().max(at + 1), Json::Null);
                        items[at] = new.0;
                    }
                    None if at < items.len() => drop(items.remove(at)),
                    None => {}
                }
                Ok(Self(array.into()))
            }
            (value, Json::Object(slice)) if let Some((start, end)) = ends(slice) => {
                Self(value).map_range(Some(&start)..Some(&end), opt, update)
            }
            (value, _) => opt.fail(Self(value), |value| Error::index(value, index.clone()).into()),
        }
    }

    fn map_range<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        range: Range<&Self>,
        opt: Opt,
        update: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        let Json::Array(items) = &self.0 else {
            return opt.fail(self, |value| Error::typ(value, "an array").into());
        };
        let span = span(&range, items.len())?;
        let values = |items: &[Json]| items.iter().cloned().map(Self).collect::<Self>();
        let middle = update(values(&items[span.clone()])).next().transpose()?.unwrap_or_default();
        ((values(&items[..span.start]) + middle)? + values(&items[span.end..])).map_err(Exn::from)
    }

    fn as_bool(&self) -> bool {
        is_true(&self.0)
    }

    fn into_string(self) -> Self {
        if self.is_utf8_str() { self } else { self.to_json() }
    }
}

/// Deletes all `paths` at once, so that no deletion shifts another's place. One that leads nowhere
/// changes nothing.
pub(super) fn delete(json: Json, paths: &[&[Json]]) -> Result<Option<Json>, Error> {
    meter::step();
    if paths.iter().any(|path| path.is_empty()) {
        return Ok(None);
    }
    let (mut by_name, mut by_place) =
        (BTreeMap::<&Text, Vec<_>>::new(), BTreeMap::<usize, Vec<_>>::new());
    for (key, rest) in paths.iter().filter_map(|path| path.split_first()) {
        match (&json, key) {
            (Json::Null, _) => {}
            (Json::Object(_), Json::String(name)) => by_name.entry(name).or_default().push(rest),
            (Json::Array(items), Json::Number(index)) => {
                place(index, items.len())
                    .into_iter()
                    .for_each(|at| by_place.entry(at).or_default().push(rest));
            }
            (Json::Array(items), Json::Object(slice))
                if let (Some((start, end)), []) = (ends(slice), rest) =>
            {
                for at in span(&(Some(&start)..Some(&end)), items.len())? {
                    meter::allocate(FIELD);
                    by_place.entry(at).or_default().push(rest);
                }
            }
            _ => return Err(Error::index(Val(json), Val(key.clone()))),
        }
    }
    let rest = |value: &Json, paths: Option<&Vec<&[Json]>>| match paths {
        Some(paths) => delete(value.clone(), paths).transpose(),
        None => Some(Ok(value.clone())),
    };
    Ok(Some(match &json {
        Json::Object(fields) => {
            meter::allocate(fields.len() * FIELD);
            let fields = fields.iter().filter_map(|(name, value)| {
                Some(rest(value, by_name.get(name))?.map(|value| (name.clone(), value)))
            });
            fields.collect::<Result<Object, _>>()?.into()
        }
        Json::Array(items) => {
            let items =
                items.iter().enumerate().filter_map(|(at, item)| rest(item, by_place.get(&at)));
            items.map(|item| item.map(Val)).collect::<ValR>()?.0
        }
        _ => json,
    }))
}
