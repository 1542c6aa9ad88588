//! The internal functions that `rewrite` inserts into `try`, `reduce` and `foreach`.

use jaq_core::box_iter::box_once;
use jaq_core::native::{Fun, bome, v};
use jaq_core::{Bind, Cv, Exn, Native, ValX, ValXs};
use shardgate_api::json::Json;

use crate::jq::library::Metered;
use crate::jq::meter::{self, ITEM_BYTES};
use crate::jq::value::{Error, Val};

pub(super) fn functions() -> [Fun<Metered>; 6] {
    let filter = || [Bind::Fun(())].into();
    let tried = Native::<Metered>::new(|mut cv| {
        let (body, context) = cv.0.pop_fun();
        Box::new(body.run((context, cv.1)).map(|output| output.map_err(refuse_break)))
    });
    let tried = tried.with_paths(|mut cv| {
        let (body, context) = cv.0.pop_fun();
        let paths = body.paths((context, cv.1));
        Box::new(paths.map(|path| path.map_err(refuse_break).map_err(refuse_non_path)))
    });
    let reduce_start = Native::<Metered>::new(|mut cv| {
        let (start, context) = cv.0.pop_fun();
        at_most_one(start.run((context, cv.1)))
    });
    let reduce_step = Native::<Metered>::new(|mut cv| {
        let (update, context) = cv.0.pop_fun();
        box_once(update.run((context, cv.1)).try_fold(Val::default(), |_, output| output))
    });
    [
        ("!tried", filter(), tried),
        ("!reduce_start", filter(), reduce_start),
        ("!reduce_step", filter(), reduce_step),
        ("!foreach_start", v(0), Native::new(|cv| bome(Ok(Val(vec![Json::Null, cv.1.0].into()))))),
        ("!foreach_step", filter(), Native::new(|cv| box_once(foreach_step(cv)))),
        ("!foreach_outputs", v(0), Native::new(|cv| foreach_outputs(cv.1))),
    ]
}

const NOT_A_PATH: &str = "invalid path expression: `path`, `del`, `pick` and the left side of an \
    assignment take only parts of the input, not computed values, variables or loops";

/// Stops the run on jaq's "invalid path expression" error, so that the expression cannot catch it.
/// jq accepts some computed values as paths, and reports the others only after the enclosing `try`
/// has ended. jaq's error can be recognized only by its text.
pub(super) fn refuse_non_path(exception: Exn<'_, Val>) -> Exn<'_, Val> {
    match exception.get_err() {
        Ok(error) if error.to_string().starts_with("invalid path expression") => {
            meter::stop(NOT_A_PATH)
        }
        Ok(error) => error.into(),
        Err(other) => other,
    }
}

/// Stops the run on a `break`. jq's `try` catches a `break`, but jaq's cannot.
fn refuse_break(exception: Exn<'_, Val>) -> Exn<'_, Val> {
    let error = exception.get_err();
    error.unwrap_or_else(|_| meter::stop("a `break` out of `try` or `?` is not supported")).into()
}

/// Stops the run on a second initial value, for which jq would run the source of the `reduce` on
/// null.
fn at_most_one(outputs: ValXs<'_, Val>) -> ValXs<'_, Val> {
    Box::new(outputs.enumerate().map(|(index, output)| {
        if index > 0 && output.is_ok() {
            meter::stop("a `reduce` with several initial values is not supported");
        }
        output
    }))
}

/// Runs one update of a `foreach`. The state is an array. Its first item is null, or an array with
/// the error that ended the last update. The outputs of that update follow.
fn foreach_step(mut call: Cv<'_, Metered>) -> ValX<'_, Val> {
    let (update, context) = call.0.pop_fun();
    let current = call.1.items()?[1..].last().cloned().unwrap_or_default();
    drop(call);
    let mut next = vec![Json::Null];
    for output in update.run((context, Val(current))) {
        match output.map_err(Exn::get_err) {
            Ok(output) => next.push(output.0),
            Err(Ok(error)) => {
                next[0] = vec![error.into_val().0].into();
                break;
            }
            Err(Err(leave)) if next.len() == 1 => return Err(leave),
            Err(Err(_)) => {
                meter::stop("a `break` after an output of the update of `foreach` is not supported")
            }
        }
        meter::allocate(if next.len() > 2 { ITEM_BYTES } else { 0 });
    }
    Ok(Val(next.into()))
}

fn foreach_outputs<'a>(state: Val) -> ValXs<'a, Val> {
    let Ok([failure, outputs @ ..]) = state.items() else { return Box::new(std::iter::empty()) };
    let mut all: Vec<_> = outputs.iter().cloned().map(Val).map(Ok).collect();
    if let Json::Array(error) = failure {
        all.push(Err(Error::new(Val(error[0].clone())).into()));
    }
    Box::new(all.into_iter())
}
