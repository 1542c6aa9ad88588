//! Parses an expression with jq's operator precedence.
//!
//! jaq's parser differs in two ways. It binds `%` tighter than `*` and `/`, and it binds `//`
//! tighter than the assignments. Its tree does not record parentheses, so they are marked in the
//! tokens before parsing.

pub(super) mod rewrite;
pub(super) mod tree;

use std::mem::take;

use jaq_core::load::lex::{Lexer, StrPart, Tok, Token};
use jaq_core::load::parse::{BinaryOp, Parser};
use jaq_core::ops::Math;

use crate::jq::syntax::tree::{Term, binary, for_each_child};

/// `(x)` is parsed as `(!parentheses | x)`.
const PARENTHESES: &str = "!parentheses";

pub(super) fn parse(code: &str) -> Option<Term<'_>> {
    let mut tokens = Lexer::new(code).lex().ok()?;
    mark_parentheses(&mut tokens);
    let mut term = Parser::new(&tokens).parse(|parser| parser.term()).ok()?;
    regroup(&mut term);
    Some(term)
}

fn mark_parentheses(tokens: &mut [Token<&str>]) {
    for index in 0..tokens.len() {
        let holds_parameters = index >= 2 && tokens[index - 2].0 == "def";
        match &mut tokens[index] {
            Token(text, Tok::Block(inner)) => {
                mark_parentheses(inner);
                if text.starts_with('(') && !holds_parameters {
                    inner.splice(..0, [Token(PARENTHESES, Tok::Word), Token("|", Tok::Sym)]);
                }
            }
            Token(_, Tok::Str(parts)) => {
                for part in parts {
                    if let StrPart::Term(token) = part {
                        mark_parentheses(std::slice::from_mut(token));
                    }
                }
            }
            _ => {}
        }
    }
}

/// A group of operators whose relative precedence differs between jaq and jq.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Product,
    AssignmentOrAlternative,
}

fn family(operator: &BinaryOp<&str>) -> Option<Family> {
    match operator {
        BinaryOp::Math(Math::Mul | Math::Div | Math::Rem) => Some(Family::Product),
        BinaryOp::Alt
        | BinaryOp::Assign
        | BinaryOp::Update
        | BinaryOp::UpdateMath(_)
        | BinaryOp::UpdateAlt => Some(Family::AssignmentOrAlternative),
        _ => None,
    }
}

fn regroup(term: &mut Term<'_>) {
    match term {
        Term::BinOp(left, _, inner) if matches!(**left, Term::Call(PARENTHESES, _)) => {
            *term = take(&mut **inner);
            regroup(term);
        }
        Term::BinOp(_, operator, _) if let Some(family) = family(operator) => {
            let (mut operands, mut operators) = (Vec::new(), Vec::new());
            flatten(take(term), family, &mut operands, &mut operators);
            *term = join(operands, operators);
        }
        _ => for_each_child(term, &mut regroup),
    }
}

fn flatten<'s>(
    mut term: Term<'s>,
    of: Family,
    operands: &mut Vec<Term<'s>>,
    operators: &mut Vec<BinaryOp<&'s str>>,
) {
    match term {
        Term::BinOp(left, operator, right) if family(&operator) == Some(of) => {
            flatten(*left, of, operands, operators);
            operators.push(operator);
            flatten(*right, of, operands, operators);
        }
        _ => {
            regroup(&mut term);
            operands.push(term);
        }
    }
}

/// Applies the operators from left to right, and `//` after all others.
fn join<'s>(operands: Vec<Term<'s>>, operators: Vec<BinaryOp<&'s str>>) -> Term<'s> {
    let mut operands = operands.into_iter();
    let mut last = operands.next().unwrap_or_default();
    let mut alternatives = Vec::new();
    for (operator, operand) in operators.into_iter().zip(operands) {
        last = match operator {
            BinaryOp::Alt => {
                alternatives.push(last);
                operand
            }
            operator => binary(last, operator, operand),
        };
    }
    alternatives.into_iter().rfold(last, |rest, first| binary(first, BinaryOp::Alt, rest))
}
