//! Updates a value as jq does: first find the paths in the original value, then change each path.
//!
//! jaq changes a value while it is still finding paths, so one change could move or hide the next
//! path.

use jaq_core::box_iter::box_once;
use jaq_core::native::{Fun, bome, unary, v};
use jaq_core::{Bind, Cv, Exn, Native, ValT as _, ValX, ValXs};
use shardgate_api::json::Json;

use crate::jq::library::Metered;
use crate::jq::library::control::refuse_non_path;
use crate::jq::meter::{self, ITEM_BYTES};
use crate::jq::value::paths;
use crate::jq::value::{Val, ValR};

pub(super) fn functions() -> [Fun<Metered>; 7] {
    let (filter, value) = (Bind::Fun(()), Bind::Var(()));
    let path = Native::<Metered>::new(|cv| {
        Box::new(each_path(cv).map(|path| Ok(path?.into_iter().map(Val).collect())))
    });
    let walk = Native::<Metered>::new(|mut cv| {
        let (change, context) = cv.0.pop_fun();
        walk(cv.1, &move |value| change.run((context.clone(), value)))
    });
    let set_path = Native::<Metered>::new(|mut cv| {
        let (path, new) = (cv.0.pop_var(), cv.0.pop_var());
        bome(path.items().and_then(|path| paths::set(cv.1, path, new)))
    });
    let get_path =
        Native::<Metered>::new(|cv| unary(cv, |value, path| paths::get(value, path.items()?)));
    let get_path = get_path.with_paths(|mut cv| {
        let path = cv.0.pop_var();
        let found = path.items().and_then(|path| {
            meter::steps(path.len());
            let mut keys = path.iter().cloned().map(Val);
            keys.try_fold(cv.1, |(value, trail), key| Ok((value.index(&key)?, trail.cons(key))))
        });
        box_once(found.map_err(Exn::from))
    });
    [
        ("getpath", v(1), get_path),
        ("!assign", [filter.clone(), value].into(), Native::new(|cv| box_once(assign(cv)))),
        (
            "!update",
            [filter.clone(), filter.clone()].into(),
            Native::new(|cv| box_once(update(cv))),
        ),
        ("path", [filter.clone()].into(), path),
        ("walk", [filter].into(), walk),
        ("_put", v(2), set_path),
        ("delpaths", v(1), Native::new(|cv| unary(cv, delete_paths))),
    ]
}

/// The paths of the call's last argument.
fn each_path(mut call: Cv<'_, Metered>) -> ValXs<'_, Vec<Json>, Val> {
    let (places, context) = call.0.pop_fun();
    Box::new(places.paths((context, (call.1, Default::default()))).map(|found| {
        let (_, keys) = found.map_err(refuse_non_path)?;
        let mut path: Vec<_> = keys.iter().map(|key| key.0.clone()).collect();
        path.reverse();
        Ok(path)
    }))
}

/// Collects the paths up to the first error, and that error. Afterwards nothing else refers to the
/// input, so it can be changed in place.
fn all_paths(call: Cv<'_, Metered>) -> (Vec<Vec<Json>>, Option<Exn<'_, Val>>) {
    let (mut all, mut bytes) = (Vec::new(), 0);
    for path in each_path(call) {
        match path {
            Ok(path) => {
                // Nested updates hold their path lists at the same time, so long lists are charged
                // in full.
                bytes += (path.len() + 1) * ITEM_BYTES;
                if bytes > 4096 {
                    meter::allocate(std::mem::take(&mut bytes));
                }
                all.push(path);
            }
            Err(exception) => return (all, Some(exception)),
        }
    }
    (all, None)
}

fn assign(mut call: Cv<'_, Metered>) -> ValX<'_, Val> {
    let (new, mut value) = (call.0.pop_var(), call.1.clone());
    let (all, failure) = all_paths(call);
    for path in &all {
        value = paths::set(value, path, new.clone())?;
    }
    failure.map_or(Ok(value), Err)
}

/// Sets each path to the first output of the update. Paths without an output are deleted at the
/// end.
fn update(mut call: Cv<'_, Metered>) -> ValX<'_, Val> {
    let ((change, context), mut value) = (call.0.pop_fun(), call.1.clone());
    let (all, failure) = all_paths(call);
    let mut deleted = Vec::new();
    for (index, path) in all.iter().enumerate() {
        let old = paths::get(value.clone(), path)?;
        // No later path reads the last path's value. Taking the value out saves `.a += [1]` from
        // copying the array.
        let is_container = matches!(old.0, Json::Array(_) | Json::Object(_));
        let is_alone = index + 1 == all.len() && deleted.is_empty();
        if is_alone && is_container && path.iter().all(paths::is_single) {
            value = paths::set(value, path, Val::default())?;
        }
        match change.run((context.clone(), old)).next() {
            Some(new) => value = paths::set(value, path, new?)?,
            None => deleted.push(&path[..]),
        }
    }
    match failure {
        Some(exception) => Err(exception),
        None => Ok(paths::delete(value, deleted)?),
    }
}

fn delete_paths(value: Val, all: Val) -> ValR {
    let all = all.items()?.iter().map(paths::items).collect::<Result<_, _>>()?;
    paths::delete(value, all)
}

/// An array keeps all outputs for each item. An object keeps the first output for each field.
fn walk<'a>(value: Val, change: &dyn Fn(Val) -> ValXs<'a, Val>) -> ValXs<'a, Val> {
    meter::step();
    let inner = |item| walk(item, change);
    let rebuilt = match &value.0 {
        Json::Array(items) => items.iter().cloned().map(Val).flat_map(inner).collect(),
        _ => value.map_values(jaq_core::path::Opt::Optional, inner),
    };
    jaq_core::box_iter::then(rebuilt, change)
}
