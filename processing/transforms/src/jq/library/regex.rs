//! jq's regex functions, built on a search that counts its steps.

use std::ops::Range;
use std::rc::Rc;

use jaq_core::box_iter::then;
use jaq_core::native::{Filter, bome, v};
use jaq_core::{Bind, Cv, RunPtr, ValT as _, ValX};
use jaq_std::ValT as _;
use shardgate_api::json::Json;
use shardgate_regex::Captures;
use shardgate_regex::oniguruma::{Alphabet, Pattern};

use crate::jq::library::Metered;
use crate::jq::library::patterns::{self, Options};
use crate::jq::meter::{self, ITEM_BYTES};
use crate::jq::value::{Error, Val, ValR};

/// The last two arguments of each function are the pattern and the flags.
pub(super) fn functions() -> [Filter<RunPtr<Metered>>; 6] {
    let filter_and_two_values = [Bind::Fun(()), Bind::Var(()), Bind::Var(())].into();
    [
        ("_test", v(2), |mut cv| bome(Search::new(&mut cv).and_then(|search| search.test()))),
        ("_matches", v(2), |cv| bome(for_each_match(cv, Search::describe))),
        ("_captures", v(2), |cv| bome(for_each_match(cv, |search, it, _| search.named(it)))),
        ("_scans", v(2), |cv| bome(for_each_match(cv, |search, it, _| Ok(search.scanned(it))))),
        ("_split", v(2), |mut cv| bome(Search::new(&mut cv).and_then(|search| search.split()))),
        ("_replace", filter_and_two_values, |cv| {
            then(replace(cv), |texts| Box::new(texts.into_iter().map(Ok)))
        }),
    ]
}

/// Calls `describe` with each match and the number of characters before that match.
fn for_each_match(
    mut call: Cv<'_, Metered>,
    describe: fn(&Search, &Captures, usize) -> ValR,
) -> ValR {
    let search = Search::new(&mut call)?;
    let text = search.text();
    let (mut byte, mut offset) = (0, 0);
    let described = search.matches().map(|groups| {
        let start = groups.whole().start;
        offset += text[byte..start].chars().count();
        byte = start;
        describe(&search, &groups, offset)
    });
    described.collect()
}

/// The n-th result uses the n-th output of the replacement for each match. As in jq, if a match has
/// no n-th output, the text before that match is dropped too.
fn replace(mut call: Cv<'_, Metered>) -> ValX<'_, Vec<Val>, Val> {
    let search = Search::new(&mut call)?;
    let (replacement, context) = call.0.pop_fun();
    let (text, mut results, mut start) = (search.text(), Vec::<String>::new(), 0);
    for groups in search.matches() {
        let before = &text[start..groups.whole().start];
        for (index, output) in
            replacement.run((context.clone(), search.named(&groups)?)).enumerate()
        {
            let output = output?;
            let inserted: &str = if matches!(output.0, Json::Null) { "" } else { output.text()? };
            if index == results.len() {
                meter::allocate(ITEM_BYTES);
                results.push(String::new());
            }
            meter::allocate(before.len() + inserted.len());
            results[index].extend([before, inserted]);
        }
        start = groups.whole().end;
    }
    if results.is_empty() {
        return Ok(vec![search.subject.clone()]);
    }
    let finished = results.into_iter().map(|result| {
        meter::allocate(text.len() - start);
        Val((result + &text[start..]).into())
    });
    Ok(finished.collect())
}

struct Search {
    /// The string to search.
    subject: Val,
    pattern: Rc<Pattern>,
    options: Options,
}

impl Search {
    fn new(call: &mut Cv<'_, Metered>) -> Result<Self, Error> {
        let (flags, pattern) = (call.0.pop_var(), call.0.pop_var());
        let (text, pattern) = (call.1.text()?, pattern.text()?);
        let options =
            Options::parse(if matches!(flags.0, Json::Null) { "" } else { flags.text()? });
        let options = options.map_err(patterns::fail)?;
        meter::scan(text.len() / 8);
        let alphabet = if text.is_ascii() { Alphabet::Ascii } else { Alphabet::Unicode };
        let pattern = patterns::compile(pattern, options.flags, alphabet)?;
        Ok(Self { subject: call.1.clone(), pattern, options })
    }

    fn text(&self) -> &str {
        self.subject.0.as_str().unwrap_or_default()
    }

    fn test(&self) -> ValR {
        Ok(Val::from(if self.options.skips_empty {
            self.matches().next().is_some()
        } else {
            meter::search(|steps| self.pattern.is_match(self.text(), steps))
        }))
    }

    fn matches(&self) -> impl Iterator<Item = Captures> {
        let mut matches = self.pattern.matches(self.text(), self.options.skips_empty);
        std::iter::from_fn(move || meter::search(|steps| matches.next(steps)))
            .inspect(|_| meter::steps(1 + self.pattern.names().len()))
            .take(if self.options.is_global { usize::MAX } else { 1 })
    }

    /// Returns the pieces of text between the matches.
    fn split(&self) -> ValR {
        let mut start = 0;
        let end = self.text().len();
        let gaps = self.matches().map(|groups| groups.whole()).chain(std::iter::once(end..end));
        Ok(gaps
            .map(|gap| self.part(Some(std::mem::replace(&mut start, gap.end)..gap.start)))
            .collect())
    }

    fn describe(&self, groups: &Captures, offset: usize) -> ValR {
        let (text, whole) = (self.text(), groups.whole());
        let count = |range: Range<usize>| {
            meter::scan(range.len());
            text[range].chars().count()
        };
        let captures = self.groups(groups).map(|(name, group)| {
            let start = group.as_ref().map(|group| offset + count(whole.start..group.start));
            let length = group.clone().map_or(0, count);
            let mut fields = [
                ("offset", start.map_or(Val::from(-1_isize), Val::from)),
                ("length", length.into()),
                ("string", self.part(group)),
                ("name", name.map_or_else(Val::default, |name| name.to_owned().into())),
            ];
            // jq lists the fields of an empty group in a different order.
            if length == 0 {
                fields.swap(1, 2);
            }
            object(fields)
        });
        object([
            ("offset", offset.into()),
            ("length", count(whole.clone()).into()),
            ("string", self.part(Some(whole.clone()))),
            ("captures", captures.collect::<ValR>()?),
        ])
    }

    fn named(&self, groups: &Captures) -> ValR {
        object(self.groups(groups).filter_map(|(name, group)| Some((name?, self.part(group)))))
    }

    /// The texts of the groups, or of the match if the pattern has none.
    fn scanned(&self, groups: &Captures) -> Val {
        if self.pattern.names().is_empty() {
            return self.part(Some(groups.whole()));
        }
        self.groups(groups).map(|(_, group)| self.part(group)).collect()
    }

    fn groups(
        &self,
        groups: &Captures,
    ) -> impl Iterator<Item = (Option<&str>, Option<Range<usize>>)> {
        let names = self.pattern.names().iter().enumerate();
        names.map(|(index, name)| (name.as_deref(), groups.group(index + 1)))
    }

    /// Null for a group that took no part in the match.
    fn part(&self, range: Option<Range<usize>>) -> Val {
        range.map_or_else(Val::default, |range| {
            self.subject.as_sub_str(self.text()[range].as_bytes())
        })
    }
}

fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Val)>) -> ValR {
    Val::from_map(fields.into_iter().map(|(name, value)| (name.to_owned().into(), value)))
}
