//! Parses Oniguruma's Perl syntax. `regex-syntax` cannot be used, because it gives many constructs
//! a different meaning.

use regex_syntax::hir::{Capture, Class, ClassUnicode, Hir, HirKind, Look, Repetition};

use super::{Alphabet, classes};
use crate::PatternError::{self, TooLarge, Unsupported};
use crate::{Flags, MAX_NESTING};

/// Oniguruma's limit.
const MAX_REPEATS: u32 = 100_000;

/// Bounds the time and memory that a pattern's classes take: one unit for each range that is
/// copied, and for each character that is folded.
const MAX_CLASS_WORK: usize = 1 << 18;

type Result<T> = std::result::Result<T, PatternError>;

pub(super) struct Parsed {
    pub hir: Hir,
    pub names: Vec<Option<String>>,
    pub has_empty_loop: bool,
    pub class_work: usize,
    /// The case-insensitive literal characters of the pattern, folded and in order.
    pub caseless_letters: String,
}

pub(super) fn parse(pattern: &str, flags: Flags, alphabet: Alphabet) -> Result<Parsed> {
    let mut parser = Parser {
        rest: pattern,
        flags,
        alphabet,
        lead: Lead::Nothing,
        depth: 0,
        class_work: 0,
        names: Vec::new(),
        has_empty_loop: false,
        caseless_letters: String::new(),
    };
    let hir = parser.alternation()?.hir;
    if !parser.rest.is_empty() {
        return Err(PatternError::syntax("unopened group"));
    }
    let Parser { names, has_empty_loop, class_work, caseless_letters, .. } = parser;
    Ok(Parsed { hir, names, has_empty_loop, class_work, caseless_letters })
}

struct Node {
    hir: Hir,
    can_be_empty: bool,
    shape: Shape,
}

/// The kind of a node, which decides whether a quantifier may follow it.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// An assertion, or an alternation with an assertion as a branch. Oniguruma cannot repeat
    /// these.
    Assertion,
    Dot,
    Other,
}

impl Node {
    fn consuming(hir: Hir) -> Self {
        Self { hir, can_be_empty: false, shape: Shape::Other }
    }

    fn assertion(look: Look) -> Self {
        Self { hir: Hir::look(look), can_be_empty: true, shape: Shape::Assertion }
    }
}

/// What precedes the parser's position in its branch of the pattern.
///
/// If a pattern's first characters are `.*`, Oniguruma tries it only at the start of the search and
/// of lines. It does so even after an assertion that fails there, and then misses matches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lead {
    TextOrStartAnchor,
    Nothing,
    OtherAssertions,
}

enum Escape {
    Char(char),
    Set(ClassUnicode),
}

struct Parser<'a> {
    rest: &'a str,
    flags: Flags,
    alphabet: Alphabet,
    lead: Lead,
    depth: u32,
    class_work: usize,
    names: Vec<Option<String>>,
    has_empty_loop: bool,
    caseless_letters: String,
}

impl Parser<'_> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self, if_missing: &str) -> Result<char> {
        let c = self.rest.chars().next().ok_or_else(|| PatternError::syntax(if_missing))?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    fn skip_ignored(&mut self) {
        while self.flags.ignore_whitespace {
            self.rest = self.rest.trim_start_matches([' ', '\t', '\n', '\r', '\x0C']);
            if !self.eat("#") {
                break;
            }
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest);
        }
    }

    fn alternation(&mut self) -> Result<Node> {
        let lead = self.lead;
        let mut branches = vec![self.sequence()?];
        while self.eat("|") {
            let earlier = std::mem::replace(&mut self.lead, lead);
            branches.push(self.sequence()?);
            self.lead = self.lead.max(earlier);
        }
        let can_be_empty = branches.iter().any(|branch| branch.can_be_empty);
        let shape = match &branches[..] {
            [only] => only.shape,
            all if all.iter().any(|branch| branch.shape == Shape::Assertion) => Shape::Assertion,
            _ => Shape::Other,
        };
        let branches = branches.into_iter().map(|branch| branch.hir).collect();
        Ok(Node { hir: Hir::alternation(branches), can_be_empty, shape })
    }

    fn sequence(&mut self) -> Result<Node> {
        let (mut items, mut can_be_empty, mut shape) = (Vec::new(), true, Shape::Other);
        loop {
            self.skip_ignored();
            if self.rest.is_empty() || self.rest.starts_with(['|', ')']) {
                return Ok(Node { hir: Hir::concat(items), can_be_empty, shape });
            }
            let (lead, is_group) = (self.lead, self.rest.starts_with('('));
            if let Some(atom) = self.atom()? {
                if !is_group && lead != Lead::TextOrStartAnchor {
                    self.lead = match atom.hir.kind() {
                        HirKind::Look(Look::Start | Look::StartCRLF) => Lead::TextOrStartAnchor,
                        HirKind::Look(_) => Lead::OtherAssertions,
                        _ => Lead::TextOrStartAnchor,
                    };
                }
                let item = self.repeated(atom, lead)?;
                shape = if items.is_empty() { item.shape } else { Shape::Other };
                can_be_empty &= item.can_be_empty;
                items.push(item.hir);
            }
        }
    }

    /// Parses one atom. Returns `None` if the atom only changes flags.
    fn atom(&mut self) -> Result<Option<Node>> {
        if self.quantifier()?.is_some() {
            return Err(Unsupported("a quantifier that follows nothing, or another quantifier"));
        }
        Ok(Some(match self.next("unexpected end")? {
            '(' => return self.group(),
            '[' => self.bracket()?,
            '.' => {
                let mut set = ClassUnicode::empty();
                if !self.flags.dot_matches_new_line {
                    set = classes::range('\n', '\n');
                }
                set.negate();
                Node { shape: Shape::Dot, ..Node::consuming(self.class(set)) }
            }
            '^' if self.flags.multi_line => Node::assertion(Look::StartCRLF),
            '^' => Node::assertion(Look::Start),
            '$' if self.flags.multi_line => Node::assertion(Look::EndLF),
            '$' => Node::assertion(Look::EndCRLF),
            '\\' if self.eat("A") => Node::assertion(Look::Start),
            '\\' if self.eat("z") => Node::assertion(Look::End),
            '\\' if self.eat("Z") => Node::assertion(Look::EndCRLF),
            '\\' if self.eat("b") => Node::assertion(Look::WordUnicode),
            '\\' if self.eat("B") => Node::assertion(Look::WordUnicodeNegate),
            '\\' => match self.escape(false)? {
                Escape::Char(c) => self.literal(c)?,
                Escape::Set(set) => Node::consuming(self.class(set)),
            },
            c => self.literal(c)?,
        }))
    }

    fn repeated(&mut self, atom: Node, lead: Lead) -> Result<Node> {
        self.skip_ignored();
        let Some((min, max)) = self.quantifier()? else { return Ok(atom) };
        let greedy = !self.eat("?");
        if self.rest.starts_with('+') {
            return Err(Unsupported("a possessive quantifier"));
        }
        let properties = atom.hir.properties();
        if atom.shape == Shape::Dot && lead == Lead::OtherAssertions && greedy && max.is_none() {
            return Err(Unsupported(r"`.*` or `.+` directly after a leading `\b`, `\B` or `$`"));
        }
        if atom.shape == Shape::Assertion || properties.maximum_len() == Some(0) {
            return Err(Unsupported("a quantifier after an anchor or an empty group"));
        }
        if max == Some(0) && properties.explicit_captures_len() > 0 {
            return Err(Unsupported("a group that is repeated zero times"));
        }
        if atom.can_be_empty && max.is_none_or(|max| max > 1) {
            // Oniguruma stops at the first empty repetition, even if the minimum is not reached.
            if min > 1 && !properties.look_set().is_empty() {
                return Err(Unsupported("a counted group that can be empty and holds an anchor"));
            }
            self.has_empty_loop = true;
        }
        let hir = Hir::repetition(Repetition { min, max, greedy, sub: Box::new(atom.hir) });
        Ok(Node { hir, can_be_empty: atom.can_be_empty || min == 0, shape: Shape::Other })
    }

    /// Parses a quantifier. A `{` that does not begin an interval is a literal.
    fn quantifier(&mut self) -> Result<Option<(u32, Option<u32>)>> {
        for (sign, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat(sign) {
                return Ok(Some(bounds));
            }
        }
        let Some(inside) = self.rest.strip_prefix('{') else { return Ok(None) };
        let after = inside.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let bounds = &inside[..inside.len() - after.len()];
        let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
        if min.is_empty() || max.contains(',') || !after.starts_with('}') {
            return Ok(None);
        }
        let count =
            |digits: &str| digits.parse().ok().filter(|n| *n <= MAX_REPEATS).ok_or(TooLarge);
        let (min, max) = (count(min)?, (!max.is_empty()).then(|| count(max)).transpose()?);
        if max.is_some_and(|max| max < min) {
            return Err(Unsupported("an interval whose end is less than its start"));
        }
        self.rest = &after[1..];
        Ok(Some((min, max)))
    }

    fn group(&mut self) -> Result<Option<Node>> {
        let outer_flags = self.flags;
        let mut captures = true;
        if ["?=", "?!", "?<=", "?<!"].iter().any(|start| self.rest.starts_with(start)) {
            return Err(Unsupported("look-around"));
        } else if self.eat("?<") {
            let is_name = |name: &str| {
                name.starts_with(|c: char| c.is_alphabetic() || c == '_')
                    && name.chars().all(classes::is_word)
            };
            let (name, rest) = (self.rest.split_once('>').filter(|(name, _)| is_name(name)))
                .ok_or(Unsupported("a group's name that is not a word"))?;
            self.names.push(Some(name.into()));
            self.rest = rest;
        } else if self.eat("?") {
            captures = false;
            if self.inline_flags()? == ')' {
                return Ok(None);
            }
        } else {
            self.names.push(None);
        }
        let index = u32::try_from(self.names.len()).map_err(|_| TooLarge)?;
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(Unsupported("more than 100 levels of nesting"));
        }
        let mut inner = self.alternation()?;
        self.next("unclosed group")?;
        self.depth -= 1;
        self.flags = outer_flags;
        if captures {
            inner.shape = Shape::Other;
            inner.hir = Hir::capture(Capture { index, name: None, sub: Box::new(inner.hir) });
        }
        Ok(Some(inner))
    }

    /// Applies the flags after `(?`, and returns the `:` or `)` that ends them.
    fn inline_flags(&mut self) -> Result<char> {
        let (mut is_on, mut is_first) = (true, true);
        loop {
            match self.next("unclosed group")? {
                'i' => self.flags.case_insensitive = is_on,
                'm' => self.flags.multi_line = is_on,
                's' => self.flags.dot_matches_new_line = is_on,
                'x' => self.flags.ignore_whitespace = is_on,
                '-' if is_on => is_on = false,
                ':' => return Ok(':'),
                ')' if !is_first => return Ok(')'),
                _ => {
                    return Err(Unsupported(
                        "`(?` before anything but `:`, `<name>` or i, m, s, x",
                    ));
                }
            }
            is_first = false;
        }
    }

    /// Reads what follows a backslash.
    fn escape(&mut self, is_in_bracket: bool) -> Result<Escape> {
        let c = self.next("incomplete escape sequence")?;
        let set = match c.to_ascii_lowercase() {
            'w' if is_in_bracket => classes::posix("word"),
            'w' => Some(classes::word()),
            'd' => classes::posix("digit"),
            's' => classes::posix("space"),
            _ => None,
        };
        if let Some(set) = set {
            return self.named_set(set, c.is_ascii_uppercase()).map(Escape::Set);
        }
        Ok(Escape::Char(match c {
            'a' => '\x07',
            'b' => '\x08',
            'e' => '\x1B',
            'f' => '\x0C',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'x' => {
                self.code_point().ok_or(Unsupported(r"`\x` other than \x00 to \x7F or \x{...}"))?
            }
            '0'..='9' | 'k' | 'g' => return Err(Unsupported("a back-reference or octal escape")),
            'p' | 'P' => return Err(Unsupported("a Unicode property")),
            c if c.is_ascii_alphabetic() => {
                return Err(Unsupported("an escaped letter other than AbBdDsSwWzZ and aefnrtx"));
            }
            c => c,
        }))
    }

    fn code_point(&mut self) -> Option<char> {
        let is_braced = self.eat("{");
        let (digits, rest) =
            if is_braced { self.rest.split_once('}')? } else { self.rest.split_at_checked(2)? };
        self.rest = rest;
        let is_hex = digits.len() <= 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let c = char::from_u32(u32::from_str_radix(digits, 16).ok().filter(|_| is_hex)?)?;
        (is_braced || c.is_ascii()).then_some(c)
    }

    fn bracket(&mut self) -> Result<Node> {
        let is_negated = self.eat("^");
        let mut ranges = Vec::new();
        let mut is_first = true;
        while std::mem::take(&mut is_first) || !self.eat("]") {
            let start = self.bracket_item()?;
            let is_range = self.rest.starts_with('-') && !self.rest.starts_with("-]");
            let set = match start {
                Escape::Set(set) => set,
                Escape::Char(first) if is_range && self.eat("-") => match self.bracket_item()? {
                    Escape::Char(last) if first <= last => classes::range(first, last),
                    _ => return Err(Unsupported("a range that does not ascend to a character")),
                },
                Escape::Char(c) => classes::range(c, c),
            };
            ranges.extend(set.iter().copied());
        }
        let mut set = ClassUnicode::new(ranges);
        classes::narrow(&mut set, self.alphabet);
        if self.flags.case_insensitive {
            self.spend(classes::add_other_cases(&mut set))?;
        }
        if is_negated {
            set.negate();
        } else if self.flags.case_insensitive {
            return self.with_spellings(set);
        }
        Ok(Node::consuming(self.class(set)))
    }

    fn bracket_item(&mut self) -> Result<Escape> {
        if self.eat("[:") {
            let is_negated = self.eat("^");
            let (set, rest) = (self.rest.split_once(":]"))
                .and_then(|(name, rest)| Some((classes::posix(name)?, rest)))
                .ok_or(Unsupported("`[:` that begins no POSIX class"))?;
            self.rest = rest;
            return self.named_set(set, is_negated).map(Escape::Set);
        }
        match self.next("unclosed character class")? {
            '\\' => self.escape(true),
            c => Ok(Escape::Char(c)),
        }
    }

    fn named_set(&mut self, set: &ClassUnicode, is_negated: bool) -> Result<ClassUnicode> {
        let mut set = set.clone();
        classes::narrow(&mut set, self.alphabet);
        self.spend(set.ranges().len())?;
        if is_negated {
            set.negate();
        }
        Ok(set)
    }

    fn literal(&mut self, c: char) -> Result<Node> {
        if !self.flags.case_insensitive {
            return Ok(Node::consuming(Hir::literal(c.encode_utf8(&mut [0; 4]).as_bytes())));
        }
        if classes::folded(c).count() == 1 {
            self.caseless_letters.extend(classes::folded(c));
        }
        let mut set = classes::range(c, c);
        self.spend(classes::add_other_cases(&mut set))?;
        self.with_spellings(set)
    }

    /// Matches a character of `set`, or that character's multi-letter folding, such as `ss` for
    /// `ß`.
    fn with_spellings(&mut self, set: ClassUnicode) -> Result<Node> {
        // An unbounded loop over the set already matches those letters one by one, if the set
        // contains them.
        let is_looped = self.rest.starts_with(['*', '+']);
        let mut branches = Vec::new();
        for spelling in classes::spellings(&set, self.alphabet) {
            if is_looped && spelling.chars().all(|letter| classes::contains(&set, letter)) {
                continue;
            }
            self.spend(16 * spelling.len())?;
            let letters = spelling.chars().map(|letter| {
                let mut cases = classes::range(letter, letter);
                cases.case_fold_simple();
                self.class(cases)
            });
            branches.push(Hir::concat(letters.collect()));
        }
        branches.insert(0, self.class(set));
        Ok(Node::consuming(Hir::alternation(branches)))
    }

    fn class(&self, mut set: ClassUnicode) -> Hir {
        if self.alphabet == Alphabet::Ascii {
            set.intersect(&classes::range('\0', '\x7F'));
        }
        Hir::class(Class::Unicode(set))
    }

    fn spend(&mut self, work: usize) -> Result<()> {
        self.class_work += work;
        if self.class_work > MAX_CLASS_WORK { Err(TooLarge) } else { Ok(()) }
    }
}
