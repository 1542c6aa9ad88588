//! Compiles a jq expression and runs it on a record.

use std::fmt::Display;

use jaq_core::compile::Undefined;
use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Def, Pattern, Term};
use jaq_core::load::{self, Arena, File, Loader};
use jaq_core::path::Part as PathPart;
use jaq_core::{Compiler, Ctx, Filter, Vars};
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::{Error, Payload, Result};

use crate::jq::library::{self, Metered, Terms, patterns};
use crate::jq::syntax::rewrite::rewrite;
use crate::jq::value::Val;
use crate::jq::{meter, syntax};
use crate::parts::{self, Part, Record};

const MAX_CODE_BYTES: usize = 16 << 10;

/// The compiler's stack size. In the worst case, jaq's compiler recurses at least once for each
/// byte of code.
const COMPILER_STACK: usize = 256 << 20;

const MAX_MESSAGE_BYTES: usize = 300;

type Variable = (&'static str, fn(&mut Record) -> Result<Json>);

const VARIABLES: [Variable; 5] = [
    ("$key", |record| Part::Key.get(record)),
    ("$topic", |record| Ok(record.topic.as_deref().map_or(Json::Null, Json::from))),
    ("$timestamp", |record| Ok(record.timestamp.map_or(Json::Null, Json::from))),
    ("$text", |record| match &mut record.value {
        Some(value) => parts::text(value.bytes()?.clone()).map(Json::from),
        None => Ok(Json::Null),
    }),
    ("$headers", |record| {
        let fields = record.headers.iter().map(|header| {
            let text =
                header.value.as_ref().map(|value| String::from_utf8_lossy(value).into_owned());
            ((*header.name).into(), text.map_or(Json::Null, Json::from))
        });
        Ok(Json::Object(fields.collect()))
    }),
];

pub(crate) struct Program {
    /// The config key that holds the expression.
    name: String,
    filter: Filter<Metered>,
    /// Whether the expression reads `.`. If not, the value is never parsed and may be any bytes.
    reads_value: bool,
    is_assignment: bool,
    pub(crate) reads_clock: bool,
    variables: Vec<Variable>,
}

impl Program {
    /// Compiles `code`, which is the value of the config key `name`.
    pub(crate) fn compile(name: &str, code: &str) -> Result<Self, ConfigError> {
        let compiled = match code.len() {
            0..=MAX_CODE_BYTES => std::thread::scope(|scope| {
                let compiler = std::thread::Builder::new().stack_size(COMPILER_STACK);
                let compiler = compiler.spawn_scoped(scope, || Self::build(name, code));
                let failed = |_| ConfigError::new("the expression cannot be compiled");
                compiler.map_err(ConfigError::new)?.join().map_err(failed)?
            }),
            _ => Err(ConfigError::new("an expression may have up to 16KiB")),
        };
        compiled.map_err(|error| error.under(name))
    }

    fn build(name: &str, code: &str) -> Result<Self, ConfigError> {
        let variables: Vec<_> =
            VARIABLES.into_iter().filter(|(name, _)| mentions(code, name)).collect();
        let arena = Arena::default();
        // This load reports syntax errors at their positions in the original code.
        let modules = Loader::new([]).load(&arena, File { code, path: () });
        let modules = modules.map_err(|errors| match errors.first().map(|(_, error)| error) {
            Some(load::Error::Lex(errors)) if let Some((what, at)) = errors.first() => {
                error_at(code, at, format_args!("expected {}", what.as_str()))
            }
            Some(load::Error::Parse(errors)) if let Some((what, at)) = errors.first() => error_at(
                code,
                at,
                format_args!("expected {}", what.as_str().replace("nothing", "the end")),
            ),
            _ => no_files(),
        })?;
        load::import(&modules, |_| Err(String::new())).map_err(|_| no_files())?;
        let failed = || ConfigError::new("the expression cannot be compiled");
        let mut term = syntax::parse(code).ok_or_else(failed)?;
        if let Some((name, reason)) = patterns::find_unsupported(&mut term, &mut Vec::new()) {
            return Err(error_at(code, name, reason));
        }
        let (is_assignment, reads_value) = (is_assignment(&term), reads_input(&term));
        let reads_clock = calls_now(&mut term);
        rewrite(&mut term);
        // The loader accepts a syntax tree only as a definition. The name `!main` keeps the
        // expression from calling itself.
        let main = [("!main", term), ("main", Term::Call("!main", Vec::new()))];
        let main = main.map(|(name, body)| Def { name, args: Vec::new(), body });
        let loader = Loader::new(library::definitions().into_iter().chain(main));
        let modules = loader.load(&arena, File { code: "main", path: () }).map_err(|_| failed())?;
        let compiler = Compiler::default().with_funs(library::functions());
        let compiler = compiler.with_global_vars(variables.iter().map(|(name, _)| *name));
        let filter = compiler.compile(modules).map_err(|errors| {
            match errors.first().and_then(|(_, errors)| errors.first()) {
                Some((name, what)) => error_at(code, name, undefined(name, what)),
                None => failed(),
            }
        })?;
        Ok(Self { name: name.into(), filter, reads_value, is_assignment, reads_clock, variables })
    }

    pub(super) fn into_condition(self) -> Result<Self, ConfigError> {
        if self.is_assignment {
            return Err(ConfigError::new(
                "`=` assigns, so the condition would always be true; compare with `==`",
            ));
        }
        Ok(Self { name: "when".into(), ..self })
    }

    /// Returns false if the expression reads the value and the record is a tombstone.
    pub(crate) fn applies_to(&self, record: &Record) -> bool {
        record.value.is_some() || !self.reads_value
    }

    /// Returns all outputs. Together they must stay within the limits of one JSON value.
    pub(super) fn all(&self, record: &mut Record) -> Result<Vec<Json>> {
        let input = if self.reads_value { Part::Value.get(record)? } else { Json::Null };
        let variables = self.variables.iter().map(|(_, read)| read(record).map(Val));
        let variables = Vars::new(variables.collect::<Result<Vec<_>>>()?);
        let outputs = meter::metered(|| {
            let context = Ctx::<Metered>::new(Terms(&self.filter.lut), variables);
            let (mut outputs, mut bytes) = (Vec::new(), 0);
            for output in self.filter.id.run((context, Val(input))) {
                let output = output.map_err(|exception| reason(exception.get_err().ok()))?.0;
                bytes += memory(&output)?;
                if bytes > 32 << 20 {
                    return Err(Error::reject("it yields more than 32MiB"));
                }
                outputs.push(output);
            }
            Ok(outputs)
        });
        outputs.map_err(|error| error.context(format_args!("`{}`", self.name)))
    }

    pub(crate) fn at_most_one(&self, record: &mut Record) -> Result<Option<Json>> {
        let mut outputs = self.all(record)?;
        if outputs.len() > 1 {
            return Err(Error::reject(format!(
                "`{}` yields several values, but may yield only one",
                self.name
            )));
        }
        Ok(outputs.pop())
    }
}

pub(super) fn memory(json: &Json) -> Result<usize> {
    Payload::from(json.clone()).memory()
}

fn reason(error: Option<jaq_core::Error<Val>>) -> Error {
    let message = match error.map(|error| error.into_val().0) {
        Some(Json::String(text)) => text.to_string(),
        other => format!("it raised {} as an error", other.unwrap_or_default().kind()),
    };
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    Error::reject(message.replace(char::is_control, " "))
}

fn mentions(code: &str, variable: &str) -> bool {
    let goes_on = |c: char| c.is_ascii_alphanumeric() || c == '_';
    code.split(variable).skip(1).any(|after| !after.starts_with(goes_on))
}

/// Makes an error that points at `at`, which must be a slice of `code`.
fn error_at(code: &str, at: &str, what: impl Display) -> ConfigError {
    let offset = at.as_ptr().addr().wrapping_sub(code.as_ptr().addr());
    let end = code.trim_end();
    let before = end.get(..offset).unwrap_or(end);
    let (line, last) = before.split('\n').enumerate().last().unwrap_or_default();
    let column = last.chars().count() + 1;
    ConfigError::new(format!("invalid jq at column {column}: {what}")).in_line(line)
}

fn undefined(name: &str, what: &Undefined) -> String {
    match what {
        Undefined::Var => {
            let known = VARIABLES.map(|(name, _)| name).join(", ");
            format!("there is no variable `{name}`; the built-in ones are {known}")
        }
        Undefined::Filter(0) => format!(
            r#"there is no function `{name}`. Write a field as .name or ."a-name", and text as '"text"'"#
        ),
        Undefined::Filter(count) => {
            format!("there is no function `{name}` with {count} argument(s)")
        }
        other => format!("there is no {} `{name}`", other.as_str()),
    }
}

fn no_files() -> ConfigError {
    ConfigError::new("an expression cannot import or include files")
}

/// Whether `term` assigns. Note that `.a = .b // 1` means `(.a = .b) // 1`.
fn is_assignment(term: &Term<&str>) -> bool {
    match term {
        Term::BinOp(left, BinaryOp::Alt, right) => is_assignment(left) || is_assignment(right),
        _ => matches!(term, Term::BinOp(_, BinaryOp::Assign, _)),
    }
}

fn calls_now(term: &mut Term<&str>) -> bool {
    let mut is_found = matches!(term, Term::Call("now", _));
    syntax::tree::for_each_child(term, &mut |child| is_found |= calls_now(child));
    is_found
}

/// Whether `term` may read `.`. Returns true when in doubt.
fn reads_input(term: &Term<&str>) -> bool {
    match term {
        Term::Num(_) | Term::Var(_) | Term::Arr(None) => false,
        Term::Call("true" | "false" | "null" | "empty" | "now", _) => false,
        Term::Neg(inner) | Term::Arr(Some(inner)) | Term::TryCatch(inner, _) => reads_input(inner),
        Term::Str(_, parts) => {
            parts.iter().any(|part| matches!(part, StrPart::Term(t) if reads_input(t)))
        }
        Term::Obj(fields) => fields.iter().any(|(name, value)| match value {
            Some(value) => reads_input(name) || reads_input(value),
            None => !matches!(name, Term::Var(_)),
        }),
        Term::BinOp(left, BinaryOp::Pipe(None), _) => reads_input(left),
        Term::BinOp(
            left,
            BinaryOp::Pipe(Some(Pattern::Var(_)))
            | BinaryOp::Comma
            | BinaryOp::Alt
            | BinaryOp::Or
            | BinaryOp::And
            | BinaryOp::Math(_)
            | BinaryOp::Cmp(_),
            right,
        ) => reads_input(left) || reads_input(right),
        Term::IfThenElse(branches, Some(otherwise)) => {
            reads_input(otherwise)
                || branches.iter().any(|(test, then)| reads_input(test) || reads_input(then))
        }
        Term::Path(start, path) => {
            reads_input(start)
                || path.0.iter().any(|(part, _)| match part {
                    PathPart::Index(index) => reads_input(index),
                    PathPart::Range(from, to) => from.iter().chain(to).any(reads_input),
                })
        }
        _ => true,
    }
}
