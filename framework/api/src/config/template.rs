//! Text with `{name}` placeholders.

use schemars::JsonSchema;
use serde::Deserialize;

use super::ConfigError;

/// Text such as `kinesis.{stream}`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Template(String);

impl Template {
    /// Fills in the placeholders. A placeholder that is not in `values` is an error. Placeholders
    /// inside a value are not expanded.
    pub fn render(&self, values: &[(&str, impl AsRef<str>)]) -> Result<String, ConfigError> {
        let (mut rendered, mut rest) = (String::new(), self.0.as_str());
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) =
                after.split_once('}').ok_or_else(|| ConfigError::new("a `{` is never closed"))?;
            let Some((_, value)) = values.iter().find(|(known, _)| *known == name.trim()) else {
                let names: Vec<_> = values.iter().map(|(name, _)| *name).collect();
                return Err(ConfigError::unknown("placeholder", name, &names));
            };
            rendered.extend([before, value.as_ref()]);
            rest = after;
        }
        Ok(rendered + rest)
    }

    /// The names of the placeholders, in order.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.0.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0.trim()))
    }

    /// Fails unless each placeholder is one of `names`, or is `field:NAME` or `header:NAME`. Returns those of
    /// the last two kinds.
    pub fn lookups_beside<'a>(
        &'a self,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<String>, ConfigError> {
        let is_lookup = |name: &&str| name.starts_with("field:") || name.starts_with("header:");
        let lookups = || self.placeholders().filter(is_lookup);
        let allowed = names.into_iter().chain(["field:NAME", "header:NAME"]).chain(lookups());
        self.render(&Vec::from_iter(allowed.map(|name| (name, ""))))?;
        Ok(lookups().map(Into::into).collect())
    }

    /// The text, if it has no placeholder.
    pub fn as_fixed(&self) -> Option<&str> {
        (!self.0.contains('{')).then_some(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(text: &str) -> Result<String, String> {
        Template(text.into()).render(&[("stream", "{a}"), ("a", "1")]).map_err(|e| e.to_string())
    }

    #[test]
    fn a_value_is_not_filled_in_again() {
        assert_eq!(render("x.{stream}.{ a }{a}").unwrap(), "x.{a}.11");
    }

    #[test]
    fn a_wrong_placeholder_names_its_cause() {
        assert!(render("{steam}").unwrap_err().contains("did you mean `stream`"));
        assert!(render("{stream").unwrap_err().contains("never closed"));
    }
}
