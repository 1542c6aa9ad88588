//! The `pattern` keyword, with searches that are charged to the [`budget`].

use std::sync::OnceLock;

use fancy_regex::{Expr, RegexBuilder};
use jsonschema::paths::Location;
use jsonschema::{Keyword, ValidationError};
use serde_json::{Map, Value};
use shardgate_regex::Regex;

use super::budget;
use super::counted::{Counted, CountedJson};

/// How many times a pattern of `patternProperties` may backtrack in one field name.
pub(super) const NAME_BACKTRACKS: usize = 1000;

/// `fancy-regex` does not report how often it backtracked. So a search is tried with each of these
/// limits in order, and each attempt is charged its full limit.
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
    /// Whether the work between two backtracks is bounded by the pattern, whatever the text.
    is_linear: bool,
    /// Whether the search can rescan the text once for each character without backtracking.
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

/// Returns how many times a search may read each byte, for a pattern that the validator runs
/// itself.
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
        let pattern = Expr::parse_tree(translated).ok()?.expr;
        let rescans = pattern.has_descendant_or_self(repeats_scan);
        let engine = Self {
            translated: translated.into(),
            is_linear: is_linear(&pattern),
            rescans,
            by_limit: Default::default(),
        };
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
            budget::steps(if self.is_linear {
                (limit + text.len()).saturating_mul(budget::scan_steps(&self.translated))
            } else {
                let scans = limit + if self.rescans { text.len() } else { 0 };
                scans.saturating_mul(budget::scan_steps(text))
            });
            if let Some(Ok(is_match)) = self.with_limit(index).map(|regex| regex.is_match(text)) {
                return is_match;
            }
        }
        budget::stop()
    }
}

/// Whether every scan of the text is either counted as backtracking or ends the search.
fn is_linear(pattern: &Expr) -> bool {
    let is_character = |part: &Expr| matches!(part, Expr::Any { .. } | Expr::Delegate { .. });
    match pattern {
        Expr::Concat(parts) => match &parts[..] {
            // Nothing can fail after a final `+` or `*`, so that loop scans only once.
            [rest @ .., Expr::Repeat { child, lo: 0 | 1, .. }] if is_character(child) => {
                rest.iter().all(|part| never_scans(part, false))
            }
            _ => never_scans(pattern, false),
        },
        _ => never_scans(pattern, false),
    }
}

/// Whether `part` has no uncounted scan. `fancy-regex` runs a loop itself, and counts its
/// backtracking, only if the loop contains a look-around. Other loops go to an engine whose work is
/// not counted.
fn never_scans(part: &Expr, is_in_look_around: bool) -> bool {
    match part {
        Expr::Empty | Expr::Assertion(_) => true,
        Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        Expr::Concat(parts) | Expr::Alt(parts) => {
            parts.iter().all(|part| never_scans(part, is_in_look_around))
        }
        Expr::Group(inner) => never_scans(inner, is_in_look_around),
        Expr::LookAround(inner, _) => never_scans(inner, true),
        Expr::Repeat { child, lo, hi, .. } => {
            // A loop's mandatory repetitions create no backtracking points.
            let is_counted = *lo <= 1
                && !is_in_look_around
                && part.has_descendant(|inner| matches!(inner, Expr::LookAround(..)));
            (*hi <= 1 || is_counted) && never_scans(child, is_in_look_around)
        }
        _ => false,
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

#[cfg(test)]
mod tests {
    use super::*;

    fn search(pattern: &str, text: &str) -> Option<bool> {
        let engine = Backtracking::new(pattern).unwrap();
        budget::limited(budget::Costs::default(), || engine.is_match(text)).ok()
    }

    #[test]
    fn a_long_text_passes_a_look_around_that_takes_linear_time() {
        let text = format!("{} id=42", "x".repeat(100_000));
        assert_eq!(search(r"(?<=id=)[0-9]+", &text), Some(true));
        assert_eq!(search(r"^((?!foo).)*$", &text), Some(true));
        assert_eq!(search(r"^((?!id).)*$", &text), Some(false));
    }

    #[test]
    fn a_long_text_is_refused_by_a_look_around_that_scans_it_again_and_again() {
        let text = "a".repeat(100_000);
        assert_eq!(search(r"^(?:(?=[ab]*$).)*$", &text), None);
        assert_eq!(search(r"(?<=a)a*b", &text), None);
    }
}
