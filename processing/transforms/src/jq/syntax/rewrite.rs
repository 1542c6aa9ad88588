//! Rewrites a syntax tree so that jaq evaluates it as jq would.
//!
//! jaq and jq differ in updates, and wherever an operand has no output or several. The rewritten
//! tree calls internal functions from `control` and `update`. Their names contain a `!`, which an
//! expression cannot spell, so a user's definition cannot shadow them.

use std::mem::{replace, take};

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::BinaryOp;
use jaq_core::ops::Math;
use jaq_core::path::{Opt, Part, Path};

use crate::jq::syntax::tree::{Term, binary, bind, call, for_each_child, pipe};

/// Nested terms can share these variable names, because each use directly follows its binding.
const FIRST: &str = "$!first";
const SECOND: &str = "$!second";

pub(crate) fn rewrite(term: &mut Term<'_>) {
    for_each_child(term, &mut rewrite);
    *term = match take(term) {
        Term::BinOp(left, operator, right) => operation(*left, operator, *right),
        Term::Str(format, parts) => string(format, parts),
        Term::Obj(fields) => object(fields),
        Term::Path(start, path) => path.0.into_iter().fold(*start, index),
        Term::TryCatch(body, handler) => Term::TryCatch(Box::new(call("!tried", [*body])), handler),
        Term::Fold(kind, source, pattern, mut arguments) => {
            fold(kind, &mut arguments);
            Term::Fold(kind, source, pattern, arguments)
        }
        other => other,
    };
}

/// Whether `term` has one output and cannot fail.
fn is_constant(term: &Term<'_>) -> bool {
    match term {
        Term::Id | Term::Num(_) | Term::Var(_) | Term::Arr(None) => true,
        Term::Call("null" | "true" | "false", arguments) => arguments.is_empty(),
        Term::Neg(inner) => matches!(**inner, Term::Num(_)),
        Term::Str(_, parts) => !parts.iter().any(|part| matches!(part, StrPart::Term(_))),
        _ => false,
    }
}

/// Whether `term` has one output or a type error. Such terms may run in any order.
fn is_plain(term: &Term<'_>) -> bool {
    match term {
        Term::Arr(Some(inner)) | Term::Neg(inner) => is_plain(inner),
        Term::Obj(fields) => fields.iter().all(is_plain_field),
        Term::Str(_, parts) => parts.iter().all(is_plain_part),
        Term::BinOp(
            left,
            BinaryOp::Pipe(None)
            | BinaryOp::Alt
            | BinaryOp::And
            | BinaryOp::Or
            | BinaryOp::Math(_)
            | BinaryOp::Cmp(_),
            right,
        ) => is_plain(right) && is_plain(left),
        Term::BinOp(left, BinaryOp::Assign | BinaryOp::Update | BinaryOp::UpdateMath(_), right) => {
            is_direct(left) && is_plain(right)
        }
        Term::IfThenElse(branches, otherwise) => {
            branches.iter().all(|(test, then)| is_plain(test) && is_plain(then))
                && otherwise.as_deref().is_none_or(is_plain)
        }
        Term::Path(start, path) => {
            is_plain(start)
                && path.0.iter().all(
                    |part| matches!(part, (Part::Index(index), Opt::Essential) if is_plain(index)),
                )
        }
        _ => is_constant(term),
    }
}

/// Whether `places` is like `.a[].b`: no selected value contains another, and no error is ignored.
fn is_direct(places: &Term<'_>) -> bool {
    let Term::Path(start, path) = places else { return false };
    matches!(**start, Term::Id)
        && path.0.iter().all(|part| match part {
            (Part::Index(index), Opt::Essential) => is_plain(index),
            (Part::Range(None, None), Opt::Essential) => true,
            _ => false,
        })
}

fn is_plain_field((key, value): &(Term<'_>, Option<Term<'_>>)) -> bool {
    is_plain(key) && value.iter().all(is_plain)
}

fn is_plain_part(part: &StrPart<&str, Term<'_>>) -> bool {
    !matches!(part, StrPart::Term(inner) if !is_plain(inner))
}

fn operation<'s>(left: Term<'s>, operator: BinaryOp<&'s str>, right: Term<'s>) -> Term<'s> {
    let with_right = |operator| binary(Term::Id, operator, Term::Var(FIRST));
    match operator {
        // jq loops over the right operand first.
        BinaryOp::Math(_) | BinaryOp::Cmp(_)
            if !(is_constant(&left)
                || is_constant(&right)
                || is_plain(&right) && is_plain(&left)) =>
        {
            bind(right, FIRST, binary(left, operator, Term::Var(FIRST)))
        }
        // In a path expression, jaq's `//` would keep the paths of the left side's nulls.
        BinaryOp::Alt if !is_plain(&left) => {
            let nothing = Some(Box::new(bind(call("!empty", []), FIRST, Term::Id)));
            let if_true = Term::IfThenElse(vec![(Term::Id, Term::Id)], nothing);
            binary(pipe(left, if_true), BinaryOp::Alt, right)
        }
        // These operators give each path one new value, so jaq's faster in-place update agrees with
        // jq.
        BinaryOp::Assign | BinaryOp::UpdateMath(_) | BinaryOp::UpdateAlt if is_direct(&left) => {
            binary(left, operator, right)
        }
        BinaryOp::Update if is_direct(&left) && is_plain(&right) => binary(left, operator, right),
        BinaryOp::Assign => bind(right, FIRST, call("!assign", [left, Term::Var(FIRST)])),
        BinaryOp::Update => update(left, right),
        BinaryOp::UpdateMath(math) => {
            bind(right, FIRST, update(left, with_right(BinaryOp::Math(math))))
        }
        BinaryOp::UpdateAlt => bind(right, FIRST, update(left, with_right(BinaryOp::Alt))),
        operator => binary(left, operator, right),
    }
}

/// jaq's own `.[] |= f` agrees with jq, and needs no list of paths.
fn update<'s>(places: Term<'s>, change: Term<'s>) -> Term<'s> {
    match &places {
        Term::Path(start, path)
            if matches!((&**start, &path.0[..]), (Term::Id, [(Part::Range(None, None), _)])) =>
        {
            binary(places, BinaryOp::Update, change)
        }
        _ => call("!update", [places, change]),
    }
}

/// An interpolated string is the sum of its parts, so jq loops over the last part first.
fn string<'s>(format: Option<&'s str>, parts: Vec<StrPart<&'s str, Term<'s>>>) -> Term<'s> {
    let terms = parts.iter().filter(|part| matches!(part, StrPart::Term(_))).count();
    if terms < 2 || parts.iter().all(is_plain_part) {
        return Term::Str(format, parts);
    }
    let parts = parts.into_iter().map(|part| Term::Str(format, vec![part]));
    parts.reduce(|sum, part| operation(sum, BinaryOp::Math(Math::Add), part)).unwrap_or_default()
}

/// jaq would drop the error of one field if a later field has no output.
fn object<'s>(mut fields: Vec<(Term<'s>, Option<Term<'s>>)>) -> Term<'s> {
    let plain_tail = fields.iter().rev().take_while(|field| is_plain_field(field)).count();
    let tail = fields.split_off(fields.len() - plain_tail);
    let tail = (!tail.is_empty()).then_some(Term::Obj(tail));
    let whole = fields.into_iter().rfold(tail, |rest, (key, value)| {
        let field = if is_constant(&key) {
            Term::Obj(vec![(key, value)])
        } else {
            let read = || Term::Path(Box::new(Term::Id), Part::Index(Term::Var(FIRST)).into());
            bind(key, FIRST, Term::Obj(vec![(Term::Var(FIRST), Some(value.unwrap_or_else(read)))]))
        };
        Some(match rest {
            None => field,
            Some(rest) => {
                bind(field, FIRST, binary(Term::Var(FIRST), BinaryOp::Math(Math::Add), rest))
            }
        })
    });
    whole.unwrap_or(Term::Obj(Vec::new()))
}

/// jq loops over the index first, and then over the indexed value.
fn index<'s>(target: Term<'s>, (mut part, optional): (Part<Term<'s>>, Opt)) -> Term<'s> {
    let is_index = matches!(part, Part::Index(_));
    let indexes: Vec<_> = match &mut part {
        Part::Index(index) => vec![index],
        Part::Range(from, to) => from.iter_mut().chain(to).collect(),
    };
    let mut bindings = Vec::new();
    for (index, name) in indexes.into_iter().zip([FIRST, SECOND]) {
        if !(is_constant(index) || is_index && is_plain(index) && is_plain(&target)) {
            bindings.push((replace(index, Term::Var(name)), name));
        }
    }
    let indexed = match target {
        Term::Path(start, mut path) => {
            path.0.push((part, optional));
            Term::Path(start, path)
        }
        target => Term::Path(Box::new(target), Path(vec![(part, optional)])),
    };
    bindings.into_iter().rfold(indexed, |body, (index, name)| bind(index, name, body))
}

/// Rewrites `reduce` and `foreach`. In jq, the next state is the update's last output, or null. jaq
/// would continue from every output.
///
/// In a path expression, jq's loops follow different rules. The initial values built below are not
/// paths, so that use is refused.
fn fold(kind: &str, arguments: &mut Vec<Term<'_>>) {
    let [start, update, extract @ ..] = &mut arguments[..] else { return };
    if kind == "reduce" {
        *start = call("!reduce_start", [take(start)]);
        if !is_plain(update) {
            *update = call("!reduce_step", [take(update)]);
        }
    } else if is_plain(update) {
        *start = bind(take(start), FIRST, Term::Var(FIRST));
    } else {
        *start = pipe(take(start), call("!foreach_start", []));
        *update = call("!foreach_step", [take(update)]);
        let outputs = call("!foreach_outputs", []);
        match extract.first_mut() {
            Some(extract) => *extract = pipe(outputs, take(extract)),
            None => arguments.push(outputs),
        }
    }
}
