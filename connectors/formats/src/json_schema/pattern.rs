//! The `pattern` keyword, with searches that are charged to the [`budget`].

use std::sync::OnceLock;

use fancy_regex::{Expr, RegexBuilder};
use jsonschema::paths::Location;
use jsonschema::{Keyword, ValidationError};
use serde_json::{Map, Value};
use shardgate_regex::Regex;

use super::budget;
use super::counted::{Counted, CountedJson};

/// How often a pattern of `patternProperties` may backtrack in one name.
pub(super) const NAME_BACKTRACKS: usize = 1000;

/// `fancy-regex` does not report how often it has backtracked. So a search is tried with each of
/// these limits in turn, and is charged for the whole of each limit that it needs.
const BACKTRACK_LIMITS: [usize; 6] = [8, 64, 512, 4096, 65_536, 1_000_000];

struct Pattern {
    source: String,
    engine: Engine,
}

enum Engine {
    Counting(Box<Regex>),
    /// For look-around and back-references.
    Backtracking(Box<Backtracking>),
}

struct Backtracking {
    translated: String,
    /// Whether it can scan the text once for each character without backtracking.
    rescans: bool,
    by_limit: [OnceLock<Option<fancy_regex::Regex>>; BACKTRACK_LIMITS.len()],
}

pub(super) fn compile<'a>(
    _: &'a Map<String, Value>,
    value: &'a Value,
    _: Location,
) -> Result<Box<dyn for<'i> Keyword<'i, CountedJson>>, ValidationError<'a>> {
    let invalid = || ValidationError::custom(format!("{value} is not a regular expression"));
    let source = value.as_str().ok_or_else(invalid)?;
    let translated = jsonschema_regex::to_rust_regex(source).map_err(|()| invalid())?;
    let engine = match Regex::unicode(&translated) {
        Ok(regex) => Engine::Counting(Box::new(regex)),
        Err(_) => {
            Engine::Backtracking(Box::new(Backtracking::new(&translated).ok_or_else(invalid)?))
        }
    };
    Ok(Box::new(Pattern { source: source.to_owned(), engine }))
}

/// For a pattern that the validator runs itself: how many times it may look at each byte.
pub(super) fn worst_case_steps(pattern: &str) -> usize {
    let translated = jsonschema_regex::to_rust_regex(pattern).ok();
    let regex = translated.and_then(|translated| Regex::unicode(&translated).ok());
    regex.map_or(NAME_BACKTRACKS, |regex| regex.state_count().min(NAME_BACKTRACKS))
}

impl Backtracking {
    fn new(translated: &str) -> Option<Self> {
        let scans = |part: &Expr| matches!(part, Expr::LookAround(..) | Expr::Backref { .. });
        let repeats_scan =
            |part: &Expr| matches!(part, Expr::Repeat { .. }) && part.has_descendant(scans);
        let rescans = Expr::parse_tree(translated).ok()?.expr.has_descendant_or_self(repeats_scan);
        let engine = Self { translated: translated.into(), rescans, by_limit: Default::default() };
        engine.with_limit(0).is_some().then_some(engine)
    }

    fn with_limit(&self, index: usize) -> Option<&fancy_regex::Regex> {
        let build = || {
            RegexBuilder::new(&self.translated)
                .backtrack_limit(BACKTRACK_LIMITS[index])
                .build()
                .ok()
        };
        self.by_limit[index].get_or_init(build).as_ref()
    }

    fn is_match(&self, text: &str) -> bool {
        for (index, limit) in BACKTRACK_LIMITS.into_iter().enumerate() {
            let scans = limit + if self.rescans { text.len() } else { 0 };
            budget::steps(scans.saturating_mul(budget::scan_steps(text)));
            if let Some(Ok(is_match)) = self.with_limit(index).map(|regex| regex.is_match(text)) {
                return is_match;
            }
        }
        budget::stop()
    }
}

impl<'i> Keyword<'i, CountedJson> for Pattern {
    fn validate(&self, instance: Counted<'i, Value>) -> Result<(), ValidationError<'i>> {
        if self.is_valid(instance) {
            return Ok(());
        }
        Err(ValidationError::custom(format!("the value does not match \"{}\"", self.source)))
    }

    fn is_valid(&self, instance: Counted<'i, Value>) -> bool {
        budget::steps(1);
        instance.0.as_str().is_none_or(|text| match &self.engine {
            Engine::Counting(regex) => budget::search(|steps| regex.is_match(text, steps)),
            Engine::Backtracking(engine) => engine.is_match(text),
        })
    }
}
