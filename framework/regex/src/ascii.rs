//! Rewrites a parsed pattern so that its classes, word boundaries and case folding are ASCII.
//!
//! Turning Unicode off in the parser would be wrong: `.` and `[^a]` would then match single bytes.

use std::mem::replace;

use regex_syntax::ast::{
    AssertionKind, Ast, ClassAscii, ClassAsciiKind, ClassBracketed, ClassPerl, ClassPerlKind,
    ClassSet, ClassSetItem, ClassSetRange, ClassSetUnion, Flag, Flags, FlagsItem, FlagsItemKind,
    Group, GroupKind, Literal, LiteralKind, Span,
};

use crate::PatternError;

const NO_UNICODE_CLASSES: &str = "Unicode character classes are not supported";

pub(crate) fn restrict(tree: &mut Ast, mut ignores_case: bool) -> Result<(), PatternError> {
    rewrite(tree, &mut ignores_case)
}

/// A flag such as `(?i)` changes `ignores_case` until the end of its group.
fn rewrite(tree: &mut Ast, ignores_case: &mut bool) -> Result<(), PatternError> {
    let span = *tree.span();
    match tree {
        Ast::Empty(_) | Ast::Dot(_) => {}
        Ast::Flags(set) => take_flags(&mut set.flags, ignores_case),
        Ast::Literal(literal) => {
            if *ignores_case && literal.c.is_ascii_alphabetic() {
                let mut item = ClassSetItem::Literal((**literal).clone());
                rewrite_item(&mut item, true)?;
                *tree = class_of(item);
            }
        }
        Ast::Assertion(assertion) => {
            if !matches!(assertion.kind, AssertionKind::StartLine | AssertionKind::EndLine) {
                *tree = without_unicode(replace(tree, Ast::empty(span)));
            }
        }
        Ast::ClassUnicode(_) => return Err(PatternError::syntax(NO_UNICODE_CLASSES)),
        Ast::ClassPerl(class) => *tree = class_of(ascii_class(class)),
        Ast::ClassBracketed(class) => match &mut class.kind {
            ClassSet::Item(item) => rewrite_item(item, *ignores_case)?,
            ClassSet::BinaryOp(_) => {
                return Err(PatternError::syntax(
                    "`&&`, `--` and `~~` are not supported in a class",
                ));
            }
        },
        Ast::Repetition(repetition) => rewrite(&mut repetition.ast, ignores_case)?,
        Ast::Group(group) => {
            let mut inside = *ignores_case;
            if let GroupKind::NonCapturing(flags) = &mut group.kind {
                take_flags(flags, &mut inside);
            }
            rewrite(&mut group.ast, &mut inside)?;
        }
        Ast::Alternation(all) => {
            all.asts.iter_mut().try_for_each(|each| rewrite(each, ignores_case))?;
        }
        Ast::Concat(all) => all.asts.iter_mut().try_for_each(|each| rewrite(each, ignores_case))?,
    }
    Ok(())
}

/// Removes `i`, which is applied here, and `u`, which has no effect.
fn take_flags(flags: &mut Flags, ignores_case: &mut bool) {
    *ignores_case = flags.flag_state(Flag::CaseInsensitive).unwrap_or(*ignores_case);
    flags.items.retain(|item| {
        !matches!(item.kind, FlagsItemKind::Flag(Flag::CaseInsensitive | Flag::Unicode))
    });
}

fn rewrite_item(item: &mut ClassSetItem, ignores_case: bool) -> Result<(), PatternError> {
    let span = *item.span();
    match item {
        ClassSetItem::Literal(one) if ignores_case => *item = both_cases(span, one.c, one.c),
        ClassSetItem::Range(range) if ignores_case => {
            *item = both_cases(span, range.start.c, range.end.c);
        }
        ClassSetItem::Ascii(class) => {
            if ignores_case && matches!(class.kind, ClassAsciiKind::Lower | ClassAsciiKind::Upper) {
                class.kind = ClassAsciiKind::Alpha;
            }
        }
        ClassSetItem::Empty(_) | ClassSetItem::Literal(_) | ClassSetItem::Range(_) => {}
        ClassSetItem::Perl(class) => *item = ascii_class(class),
        ClassSetItem::Unicode(_) => return Err(PatternError::syntax(NO_UNICODE_CLASSES)),
        ClassSetItem::Bracketed(_) => {
            return Err(PatternError::syntax("nested character classes are not supported"));
        }
        ClassSetItem::Union(union) => {
            union.items.iter_mut().try_for_each(|each| rewrite_item(each, ignores_case))?;
        }
    }
    Ok(())
}

/// The characters from `first` to `last`, and the other case of the ASCII letters among them.
fn both_cases(span: Span, first: char, last: char) -> ClassSetItem {
    let literal = |c| Literal { span, kind: LiteralKind::Verbatim, c };
    let range = |start, end| {
        ClassSetItem::Range(ClassSetRange { span, start: literal(start), end: literal(end) })
    };
    let other_case = |letter: char| char::from(letter as u8 ^ 0x20);
    let mut items = vec![range(first, last)];
    for (a, z) in [('a', 'z'), ('A', 'Z')] {
        let (start, end) = (first.max(a), last.min(z));
        if start <= end {
            items.push(range(other_case(start), other_case(end)));
        }
    }
    ClassSetItem::Union(ClassSetUnion { span, items })
}

fn ascii_class(class: &ClassPerl) -> ClassSetItem {
    let kind = match class.kind {
        ClassPerlKind::Digit => ClassAsciiKind::Digit,
        ClassPerlKind::Space => ClassAsciiKind::Space,
        ClassPerlKind::Word => ClassAsciiKind::Word,
    };
    ClassSetItem::Ascii(ClassAscii { span: class.span, kind, negated: class.negated })
}

fn class_of(item: ClassSetItem) -> Ast {
    let span = *item.span();
    Ast::class_bracketed(ClassBracketed { span, negated: false, kind: ClassSet::Item(item) })
}

/// Wraps `tree` in `(?-u:...)`.
fn without_unicode(tree: Ast) -> Ast {
    let span = *tree.span();
    let items = [FlagsItemKind::Negation, FlagsItemKind::Flag(Flag::Unicode)];
    let flags = Flags { span, items: items.map(|kind| FlagsItem { span, kind }).into() };
    Ast::group(Group { span, kind: GroupKind::NonCapturing(flags), ast: Box::new(tree) })
}
