//! Compiles a `.proto` text with its imports.

use protox::file::{File, FileResolver, GoogleFileResolver};
use protox::prost_reflect::FileDescriptor;
use protox::{Compiler, Error};

use crate::codec::Sources;

const ROOT: &str = "(schema)";

/// The parser calls itself for each level.
const MOST_BRACES: usize = 64;

/// Confluent's serializers take these for granted, and register no reference for them.
const BUILT_IN: [(&str, &str); 7] = [
    (
        "confluent/meta.proto",
        r#"package confluent;
        import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    (
        "google/type/date.proto",
        "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
    ),
    ("google/type/decimal.proto", "package google.type; message Decimal { string value = 1; }"),
    (
        "google/type/latlng.proto",
        "package google.type; message LatLng { double latitude = 1; double longitude = 2; }",
    ),
    (
        "google/type/money.proto",
        "package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/timeofday.proto",
        "package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

struct Texts(Vec<(String, String)>);

impl FileResolver for Texts {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        match self.0.iter().find(|(known, _)| known == name) {
            Some((_, text)) if !name.starts_with("google/protobuf/") => parse(name, text),
            _ => built_in(name),
        }
    }
}

fn built_in(name: &str) -> Result<File, Error> {
    match BUILT_IN.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => File::from_source(name, &format!("syntax = \"proto3\"; {text}")),
        None => GoogleFileResolver::new().open_file(name),
    }
}

/// Serializers register a compiled file in base64, and some registries hand it back that way.
fn parse(name: &str, text: &str) -> Result<File, Error> {
    let compiled = base64_simd::STANDARD.decode_to_vec(text.trim()).ok();
    if let Some(file) =
        compiled.and_then(|bytes| File::decode_file_descriptor_proto(&bytes[..]).ok())
    {
        let mut file = file.file_descriptor_proto().clone();
        file.name = Some(name.into());
        return Ok(File::from_file_descriptor_proto(file));
    }
    let mut depths = text.bytes().scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
        Some(*depth)
    });
    if depths.any(|depth| depth > MOST_BRACES) {
        return Err(Error::new(std::io::Error::other(format!(
            "it is nested more than {MOST_BRACES} levels deep"
        ))));
    }
    File::from_source(name, text)
}

/// The debug form has the line and the column.
fn explain(error: Error) -> String {
    format!("{error:?}").replace(&format!("{ROOT}:"), "line ")
}

pub(super) fn file(sources: &Sources) -> Result<FileDescriptor, String> {
    let mut texts = sources.references.clone();
    texts.push((ROOT.into(), sources.text.clone()));
    let mut compiler = Compiler::with_file_resolver(Texts(texts));
    compiler.open_file(ROOT).map_err(explain)?;
    compiler.descriptor_pool().get_file_by_name(ROOT).ok_or_else(|| "it is empty".into())
}

/// The files that `text` imports, but for those that are built in.
pub(crate) fn imports(text: &str) -> Result<Vec<String>, String> {
    let mut names = parse(ROOT, text).map_err(explain)?.file_descriptor_proto().dependency.clone();
    names.retain(|name| built_in(name).is_err());
    Ok(names)
}
