//! What jq's regular expressions rest on. jaq's own collect every match before one can be counted.

use std::ops::Range;
use std::rc::Rc;

use jaq_core::ValT as _;
use jaq_std::ValT as _;
use shardgate_api::json::Json;
use shardgate_regex::{Captures, Flags, Regex, Searcher};

use super::value::{Error, Val, ValR};
use super::{meter, patterns};

pub(super) struct Search {
    text: Val,
    regex: Rc<Regex>,
    is_global: bool,
    skips_empty: bool,
}

impl Search {
    pub(super) fn new(text: Val, pattern: &Val, flags: &Val) -> Result<Self, Error> {
        let pattern = pattern.text()?;
        text.text()?;
        let flags: &str = if matches!(flags.0, Json::Null) { "" } else { flags.text()? };
        if !flags.chars().all(|flag| "gnimslxp".contains(flag)) {
            return Err(Error::str("a regular expression's flags are g, n, i, m, s, l, x and p"));
        }
        let options = Flags {
            case_insensitive: flags.contains('i'),
            multi_line: flags.contains(['m', 'p']),
            dot_matches_new_line: flags.contains(['s', 'p']),
            swap_greed: flags.contains('l'),
            ignore_whitespace: flags.contains('x'),
        };
        let regex = patterns::compile(pattern, options)?;
        Ok(Self { text, regex, is_global: flags.contains('g'), skips_empty: flags.contains('n') })
    }

    /// For each match an array: the whole, and then each group that took part.
    pub(super) fn matches(&self) -> ValR {
        let text: &str = self.text.text()?;
        let (mut byte, mut offset) = (0, 0);
        let described = self.captures(text).map(|groups| {
            let start = groups.whole().start;
            offset += text[byte..start].chars().count();
            byte = start;
            let described = self.groups(&groups).map(|(name, group)| {
                meter::scan(group.end - byte);
                let fields: [(&str, Val); 3] = [
                    ("offset", (offset + text[byte..group.start].chars().count()).into()),
                    ("length", text[group.clone()].chars().count().into()),
                    ("string", self.part(&text[group])),
                ];
                object(fields.into_iter().chain(name.map(|name| ("name", name.to_owned().into()))))
            });
            described.collect::<ValR>()
        });
        described.collect()
    }

    /// The text around the matches, and with `has_groups` an object of named groups for each match.
    pub(super) fn split(&self, has_groups: bool) -> ValR {
        let text: &str = self.text.text()?;
        let (mut parts, mut start) = (Vec::new(), 0);
        for groups in self.captures(text) {
            let whole = groups.whole();
            meter::allocate(meter::ITEM);
            parts.push(self.part(&text[start..whole.start]));
            start = whole.end;
            if has_groups {
                let named = |(name, group): (Option<_>, Range<usize>)| {
                    Some((name?, self.part(&text[group])))
                };
                parts.push(object(self.groups(&groups).filter_map(named))?);
            }
        }
        parts.push(self.part(&text[start..]));
        Ok(parts.into_iter().collect())
    }

    fn captures<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Captures> {
        let mut searcher = Searcher::new(&self.regex, text);
        std::iter::from_fn(move || meter::search(|steps| searcher.next(steps)))
            .inspect(|_| meter::steps(self.regex.group_count()))
            .filter(|groups| !(self.skips_empty && groups.whole().is_empty()))
            .take(if self.is_global { usize::MAX } else { 1 })
    }

    fn groups(&self, groups: &Captures) -> impl Iterator<Item = (Option<&str>, Range<usize>)> {
        let names = self.regex.group_names().enumerate();
        names.filter_map(|(index, name)| Some((name, groups.group(index)?)))
    }

    fn part(&self, part: &str) -> Val {
        self.text.as_sub_str(part.as_bytes())
    }
}

fn object<'a>(fields: impl Iterator<Item = (&'a str, Val)>) -> ValR {
    Val::from_map(fields.map(|(name, value)| (name.to_owned().into(), value)))
}
