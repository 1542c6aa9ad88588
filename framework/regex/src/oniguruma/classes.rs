//! Oniguruma's character classes and case folding.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use super::Alphabet;

/// The POSIX classes, in the syntax of `regex-syntax`.
const POSIX: [(&str, &str); 14] = [
    ("alnum", r"[\p{Alphabetic}\p{Nd}]"),
    ("alpha", r"\p{Alphabetic}"),
    ("ascii", r"[\x00-\x7F]"),
    ("blank", r"[\t\p{Zs}]"),
    ("cntrl", r"\p{Cc}"),
    ("digit", r"\p{Nd}"),
    ("graph", r"[^\p{White_Space}\p{Cc}\p{Cn}]"),
    ("lower", r"\p{Lowercase}"),
    ("print", r"[[^\p{White_Space}\p{Cc}\p{Cn}]\p{Zs}]"),
    ("punct", r"[\p{P}\p{S}]"),
    ("space", r"\p{White_Space}"),
    ("upper", r"\p{Uppercase}"),
    ("word", r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}]"),
    ("xdigit", "[0-9A-Fa-f]"),
];

static POSIX_SETS: LazyLock<[ClassUnicode; 14]> =
    LazyLock::new(|| POSIX.map(|(_, definition)| parse(definition)));

/// Outside brackets, `\w` and `\b` also treat these Latin-1 numerals as word characters.
static WORD: LazyLock<ClassUnicode> =
    LazyLock::new(|| parse(r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}²³¹¼½¾]"));

static CASED: LazyLock<ClassUnicode> = LazyLock::new(|| parse(r"\p{Cased}"));

/// ASCII, and the characters that match ASCII letters when case is ignored.
static NEAR_ASCII: LazyLock<ClassUnicode> =
    LazyLock::new(|| parse(r"[\x00-\x7Fßẞſ\u{212A}\u{FB00}-\u{FB06}]"));

/// The characters that fold to several characters, sorted, each with its folded form.
static LIGATURES: LazyLock<Vec<(char, String)>> = LazyLock::new(|| {
    let cased = CASED.iter().flat_map(|range| range.start()..=range.end());
    cased
        .map(|c| (c, folded(c).collect::<String>()))
        .filter(|it| it.1.chars().count() > 1)
        .collect()
});

fn parse(definition: &str) -> ClassUnicode {
    match regex_syntax::parse(definition).map(|hir| hir.into_kind()) {
        Ok(HirKind::Class(Class::Unicode(set))) => set,
        _ => unreachable!("each definition is a class of several characters"),
    }
}

pub(super) fn range(first: char, last: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(first, last)])
}

pub(super) fn posix(name: &str) -> Option<&'static ClassUnicode> {
    POSIX.iter().position(|(known, _)| *known == name).map(|index| &POSIX_SETS[index])
}

pub(super) fn word() -> &'static ClassUnicode {
    &WORD
}

pub(super) fn is_word(c: char) -> bool {
    if c.is_ascii() { c.is_ascii_alphanumeric() || c == '_' } else { contains(&WORD, c) }
}

pub(super) fn contains(set: &ClassUnicode, c: char) -> bool {
    let ranges = set.ranges();
    ranges.get(ranges.partition_point(|range| range.end() < c)).is_some_and(|it| it.start() <= c)
}

/// Drops the characters that can have no effect on a text in `alphabet`.
pub(super) fn narrow(set: &mut ClassUnicode, alphabet: Alphabet) {
    if alphabet == Alphabet::Ascii {
        set.intersect(&NEAR_ASCII);
    }
}

/// Adds the other cases of each character. Returns the number of characters that it looked up.
pub(super) fn add_other_cases(set: &mut ClassUnicode) -> usize {
    let mut cased = set.clone();
    if !set.is_ascii() {
        cased.intersect(&CASED);
    }
    let count = cased.iter().map(ClassUnicodeRange::len).sum();
    cased.case_fold_simple();
    set.union(&cased);
    count
}

/// The case-folded form of `c`.
pub(super) fn folded(c: char) -> impl Iterator<Item = char> {
    c.to_lowercase().flat_map(char::to_uppercase).flat_map(char::to_lowercase)
}

/// Returns the multi-letter foldings of the characters in `set`, such as `ss` for `ß`.
pub(super) fn spellings(set: &ClassUnicode, alphabet: Alphabet) -> Vec<&'static str> {
    let mut found = Vec::new();
    if !set.is_ascii() {
        for (ligature, letters) in LIGATURES.iter() {
            let can_occur = alphabet == Alphabet::Unicode || letters.is_ascii();
            if can_occur && contains(set, *ligature) && !found.contains(&letters.as_str()) {
                found.push(letters.as_str());
            }
        }
    }
    found
}

/// Returns the sorted characters whose multi-letter folding occurs in `letters`.
pub(super) fn ligatures_in(letters: &str) -> Vec<char> {
    if letters.is_empty() {
        return Vec::new();
    }
    LIGATURES.iter().filter(|(_, run)| letters.contains(run)).map(|(c, _)| *c).collect()
}
