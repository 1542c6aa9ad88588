//! Builds and walks jaq's syntax tree.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{self, BinaryOp, Pattern};
use jaq_core::path::Part;

pub(crate) type Term<'s> = parse::Term<&'s str>;

pub(crate) fn binary<'s>(left: Term<'s>, operator: BinaryOp<&'s str>, right: Term<'s>) -> Term<'s> {
    Term::BinOp(Box::new(left), operator, Box::new(right))
}

/// `first | second`
pub(crate) fn pipe<'s>(first: Term<'s>, second: Term<'s>) -> Term<'s> {
    binary(first, BinaryOp::Pipe(None), second)
}

/// `source as $name | body`
pub(crate) fn bind<'s>(source: Term<'s>, name: &'s str, body: Term<'s>) -> Term<'s> {
    binary(source, BinaryOp::Pipe(Some(Pattern::Var(name))), body)
}

pub(crate) fn call<'s, const N: usize>(name: &'s str, arguments: [Term<'s>; N]) -> Term<'s> {
    Term::Call(name, arguments.into())
}

/// The text of a string without interpolation.
pub(crate) fn literal(term: &Term<'_>) -> Option<String> {
    let Term::Str(None, parts) = term else { return None };
    let parts = parts.iter().map(|part| match part {
        StrPart::Str(text) => Some((*text).to_owned()),
        StrPart::Char(c) => Some(c.to_string()),
        StrPart::Term(_) => None,
    });
    parts.collect()
}

pub(crate) fn for_each_child<'s>(term: &mut Term<'s>, visit: &mut dyn FnMut(&mut Term<'s>)) {
    match term {
        Term::Id | Term::Recurse | Term::Num(_) | Term::Var(_) | Term::Break(_) => {}
        Term::Arr(None) => {}
        Term::Arr(Some(inner)) | Term::Neg(inner) | Term::Label(_, inner) => visit(inner),
        Term::Str(_, parts) => {
            for part in parts {
                if let StrPart::Term(inner) = part {
                    visit(inner);
                }
            }
        }
        Term::Obj(fields) => {
            for (key, value) in fields {
                visit(key);
                value.iter_mut().for_each(&mut *visit);
            }
        }
        Term::BinOp(left, operator, right) => {
            visit(left);
            if let BinaryOp::Pipe(Some(pattern)) = operator {
                for_each_key(pattern, visit);
            }
            visit(right);
        }
        Term::Fold(_, source, pattern, arguments) => {
            visit(source);
            for_each_key(pattern, visit);
            arguments.iter_mut().for_each(visit);
        }
        Term::TryCatch(body, handler) => {
            visit(body);
            handler.iter_mut().for_each(|handler| visit(handler));
        }
        Term::IfThenElse(branches, otherwise) => {
            for (test, then) in branches {
                visit(test);
                visit(then);
            }
            otherwise.iter_mut().for_each(|otherwise| visit(otherwise));
        }
        Term::Def(definitions, body) => {
            definitions.iter_mut().for_each(|definition| visit(&mut definition.body));
            visit(body);
        }
        Term::Call(_, arguments) => arguments.iter_mut().for_each(visit),
        Term::Path(start, path) => {
            visit(start);
            for (part, _) in &mut path.0 {
                match part {
                    Part::Index(index) => visit(index),
                    Part::Range(from, to) => from.iter_mut().chain(to).for_each(&mut *visit),
                }
            }
        }
    }
}

fn for_each_key<'s>(pattern: &mut Pattern<&'s str>, visit: &mut dyn FnMut(&mut Term<'s>)) {
    match pattern {
        Pattern::Var(_) => {}
        Pattern::Arr(items) => items.iter_mut().for_each(|item| for_each_key(item, visit)),
        Pattern::Obj(fields) => {
            for (key, inner) in fields {
                visit(key);
                for_each_key(inner, visit);
            }
        }
    }
}
