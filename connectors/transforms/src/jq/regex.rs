//! What jq's regular expressions rest on. jaq's own collect every match before one can be counted.

use jaq_core::ValT as _;
use jaq_std::ValT as _;
use regex_lite::{Captures, Match, Regex, RegexBuilder};
use shardgate_api::json::Json;

use super::meter;
use super::value::{Error, Val, ValR};

/// A search takes memory for each group at each state of the compiled expression.
const MAX_GROUPS: usize = 100;
const MAX_COMPILED_BYTES: usize = 512 << 10;

/// What parsing takes for each byte of an expression, before its size is checked.
const PARSED_BYTES: usize = 128;

pub(super) struct Search {
    text: Val,
    regex: Regex,
    is_global: bool,
    skips_empty: bool,
}

impl Search {
    pub(super) fn new(text: Val, pattern: &Val, flags: &Val) -> Result<Self, Error> {
        let (pattern, length) = (pattern.text()?, text.text()?.len());
        let flags: &str = if matches!(flags.0, Json::Null) { "" } else { flags.text()? };
        if !flags.chars().all(|flag| "gnimslxp".contains(flag)) {
            return Err(Error::str("a regular expression's flags are g, n, i, m, s, l, x and p"));
        }
        meter::steps(200 + pattern.len() + length / 4);
        meter::borrow(pattern.len() * PARSED_BYTES);
        let regex = RegexBuilder::new(pattern)
            .case_insensitive(flags.contains('i'))
            .multi_line(flags.contains(['m', 'p']))
            .dot_matches_new_line(flags.contains(['s', 'p']))
            .swap_greed(flags.contains('l'))
            .ignore_whitespace(flags.contains('x'))
            .size_limit(MAX_COMPILED_BYTES)
            .build()
            .map_err(|error| Error::str(format_args!("invalid regular expression: {error}")))?;
        if regex.captures_len() > 1 + MAX_GROUPS {
            return Err(Error::str("a regular expression may have up to 100 groups"));
        }
        Ok(Self { text, regex, is_global: flags.contains('g'), skips_empty: flags.contains('n') })
    }

    /// For each match an array: the whole, and then each group that took part.
    pub(super) fn matches(&self) -> ValR {
        let text: &str = self.text.text()?;
        let (mut byte, mut offset) = (0, 0);
        let described = self.captures(text).map(|(whole, groups)| {
            offset += text[byte..whole.start()].chars().count();
            byte = whole.start();
            let described = self.groups(&groups).map(|(name, group)| {
                meter::scan(group.end() - byte);
                let fields: [(&str, Val); 3] = [
                    ("offset", (offset + text[byte..group.start()].chars().count()).into()),
                    ("length", group.as_str().chars().count().into()),
                    ("string", self.part(group.as_str())),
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
        for (whole, groups) in self.captures(text) {
            meter::allocate(meter::ITEM);
            parts.push(self.part(&text[start..whole.start()]));
            start = whole.end();
            if has_groups {
                let named =
                    |(name, group): (Option<_>, Match)| Some((name?, self.part(group.as_str())));
                parts.push(object(self.groups(&groups).filter_map(named))?);
            }
        }
        parts.push(self.part(&text[start..]));
        Ok(parts.into_iter().collect())
    }

    fn captures<'t>(&self, text: &'t str) -> impl Iterator<Item = (Match<'t>, Captures<'t>)> {
        let all = self.regex.captures_iter(text).inspect(|groups| meter::steps(groups.len()));
        all.filter_map(|groups| Some((groups.get(0)?, groups)))
            .filter(|(whole, _)| !(self.skips_empty && whole.is_empty()))
            .take(if self.is_global { usize::MAX } else { 1 })
    }

    fn groups<'t>(&self, groups: &Captures<'t>) -> impl Iterator<Item = (Option<&str>, Match<'t>)> {
        self.regex.capture_names().zip(groups.iter()).filter_map(|(name, it)| Some((name, it?)))
    }

    fn part(&self, part: &str) -> Val {
        self.text.as_sub_str(part.as_bytes())
    }
}

fn object<'a>(fields: impl Iterator<Item = (&'a str, Val)>) -> ValR {
    Val::from_map(fields.map(|(name, value)| (name.to_owned().into(), value)))
}
