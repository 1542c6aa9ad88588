//! Records what `serde_yaml`'s values lose: each key's line, and each scalar as it was written.
//!
//! This pass runs first, so it also refuses a file that would be too costly to expand.

use std::collections::BTreeMap;

use saphyr_parser::{Event, Parser, ScalarStyle, Span, StrInput};

const MAX_DEPTH: usize = 32;

/// Limit on the estimated size of a file, with its aliases expanded.
const MAX_EXPANDED_BYTES: usize = 4 << 20;
const NODE_BYTES: usize = 32;

/// The line and the message of a syntax error or an exceeded limit.
pub(super) type ParseError = (Option<usize>, String);

/// A key's line, its value's text if that is a scalar, and the keys below it.
#[derive(Clone, Default)]
pub(super) struct Outline {
    pub line: usize,
    pub text: Option<String>,
    /// Whether the key has no value and stands between `{` and `}`.
    pub is_bare: bool,
    /// Whether the value is a scalar without quotes.
    pub is_plain: bool,
    /// The first line of the value, if it is a `|` block, which keeps its line breaks.
    pub block_line: Option<usize>,
    children: BTreeMap<String, Outline>,
    weight: usize,
    /// The number of levels below this node.
    height: usize,
}

impl Outline {
    /// The outline of each document in `text`.
    pub(super) fn parse(text: &str) -> Result<Vec<Self>, ParseError> {
        let mut reader = Reader {
            text,
            events: Parser::new_from_str(text),
            anchors: BTreeMap::new(),
            weight: 0,
        };
        let mut documents = Vec::new();
        loop {
            match reader.event()? {
                (Event::StreamEnd, _) => return Ok(documents),
                (Event::DocumentStart(_), _) => documents.extend(reader.node(0)?),
                _ => {}
            }
        }
    }

    /// The value at `key`, which may have been merged in with `<<`.
    pub(super) fn child(&self, key: &str) -> Option<&Self> {
        self.children.get(key).or_else(|| {
            let merged = self.children.get("<<")?;
            merged.child(key).or_else(|| {
                (0..).map_while(|i| merged.children.get(&i.to_string())).find_map(|m| m.child(key))
            })
        })
    }

    /// The line of the deepest key of `path` that exists.
    pub(super) fn line_of(&self, path: &[String]) -> usize {
        match path.split_first().and_then(|(key, rest)| Some((self.child(key)?, rest))) {
            Some((child, rest)) => child.line_of(rest),
            None => self.line,
        }
    }
}

struct Reader<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Outline>,
    weight: usize,
}

impl<'a> Reader<'a> {
    fn event(&mut self) -> Result<(Event<'a>, Span), ParseError> {
        match self.events.next() {
            Some(Ok(event)) => Ok(event),
            Some(Err(error)) => {
                let mut line = error.marker().line();
                let mut advice =
                    "Check the indentation, and quote values that hold `: `, `{` or `#`";
                if error.info().ends_with("tab") {
                    // The parser points at the value before the tab.
                    let mut lines = self.text.lines().skip(line.saturating_sub(1));
                    line += lines
                        .position(|line| line.trim_start_matches(' ').starts_with('\t'))
                        .unwrap_or(0);
                    advice = "Indent with spaces";
                }
                if let Some(index) =
                    self.text.lines().take(line).position(|line| line.contains('\u{a0}'))
                {
                    (line, advice) = (index + 1, "This line has a no-break space: type it again");
                }
                Err((Some(line), format!("invalid YAML: {}. {advice}", error.info())))
            }
            None => Ok((Event::StreamEnd, Span::default())),
        }
    }

    /// Reads one value. Returns `None` at the end of the enclosing list or map.
    fn node(&mut self, depth: usize) -> Result<Option<Outline>, ParseError> {
        let (event, span) = self.event()?;
        let line = span.start.line();
        let too_deep = || Err((Some(line), format!("nested more than {MAX_DEPTH} levels deep")));
        if depth > MAX_DEPTH {
            return too_deep();
        }
        let before = self.weight;
        let mut node = Outline { line, ..Outline::default() };
        let anchor = match event {
            Event::Alias(anchor) => {
                let anchored = self
                    .anchors
                    .get(&anchor)
                    .ok_or((Some(line), "an alias refers to itself".into()))?;
                node = Outline { line, ..anchored.clone() };
                self.weight += node.weight;
                0
            }
            Event::Scalar(text, style, anchor, _) => {
                node.is_plain = style == ScalarStyle::Plain;
                node.block_line = (style == ScalarStyle::Literal).then_some(line + 1);
                self.weight += text.len();
                node.text = Some(text.into_owned());
                anchor
            }
            Event::SequenceStart(anchor, _) => {
                while let Some(item) = self.node(depth + 1)? {
                    node.children.insert(node.children.len().to_string(), item);
                }
                anchor
            }
            Event::MappingStart(anchor, _) => {
                while let Some(key) = self.node(depth + 1)? {
                    let name = key.text.ok_or((
                        Some(key.line),
                        "a key must be a single value; quote values that hold `{`".into(),
                    ))?;
                    let value = self.node(depth + 1)?.unwrap_or_default();
                    // The start event has a non-empty span only for a map in braces.
                    let is_bare =
                        !span.is_empty() && matches!(value.text.as_deref(), Some("" | "~"));
                    let value = Outline { line: key.line, is_bare, ..value };
                    if let Some(first) = node.children.insert(name.clone(), value) {
                        let message = format!(
                            "`{}` is also set in line {}; remove one",
                            name.escape_debug(),
                            first.line
                        );
                        return Err((Some(key.line), message));
                    }
                }
                anchor
            }
            _ => return Ok(None),
        };
        node.height = node.children.values().map(|child| child.height + 1).max().unwrap_or(0);
        if depth + node.height > MAX_DEPTH {
            return too_deep();
        }
        self.weight += NODE_BYTES;
        node.weight = self.weight - before;
        if anchor != 0 {
            self.weight += node.weight;
            self.anchors.insert(anchor, node.clone());
        }
        if self.weight > MAX_EXPANDED_BYTES {
            return Err((
                Some(line),
                "the file is larger than 4MiB once parsed and its aliases expanded".into(),
            ));
        }
        Ok(Some(node))
    }
}
