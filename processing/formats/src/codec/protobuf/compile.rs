//! Compiles a `.proto` text with its imports.

use protox::file::{File, FileResolver, GoogleFileResolver};
use protox::prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, UninterpretedOption,
};
use protox::prost_reflect::{FileDescriptor, MessageDescriptor};
use protox::{Compiler, Error};

use crate::codec::Sources;

const ROOT: &str = "(schema)";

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
    match super::built_in::text(name) {
        Some(text) => File::from_source(name, &text),
        None => GoogleFileResolver::new().open_file(name),
    }
}

/// Parses a compiled descriptor in base64. Serializers register schemas in that form, and some
/// registries return them unchanged.
fn compiled(text: &str) -> Option<File> {
    let bytes = base64_simd::STANDARD.decode_to_vec(text.trim()).ok()?;
    File::decode_file_descriptor_proto(&bytes[..]).ok()
}

/// Whether the schema declares its map entries as explicit messages.
pub(super) fn declares_entries(text: &str) -> bool {
    text.contains("map_entry") || compiled(text).is_some()
}

/// Parses a file, and keeps only the options that affect records. The values of other options could
/// be nested without limit.
fn parse(name: &str, text: &str) -> Result<File, Error> {
    let file = compiled(text).map_or_else(|| File::from_source(name, text), Ok)?;
    let mut file = file.file_descriptor_proto().clone();
    (file.name, file.options) = (Some(name.into()), None);
    (file.service, file.extension) = Default::default();
    file.message_type.iter_mut().for_each(trim_message);
    file.enum_type.iter_mut().for_each(trim_enum);
    Ok(File::from_file_descriptor_proto(file))
}

fn trim_message(message: &mut DescriptorProto) {
    (message.extension, message.extension_range) = Default::default();
    message.oneof_decl.iter_mut().for_each(|oneof| oneof.options = None);
    message.options.iter_mut().for_each(|options| trim(&mut options.uninterpreted_option));
    for options in message.field.iter_mut().flat_map(|field| &mut field.options) {
        trim(&mut options.uninterpreted_option);
    }
    message.nested_type.iter_mut().for_each(trim_message);
    message.enum_type.iter_mut().for_each(trim_enum);
}

fn trim_enum(symbols: &mut EnumDescriptorProto) {
    symbols.value.iter_mut().for_each(|symbol| symbol.options = None);
    symbols.options.iter_mut().for_each(|options| trim(&mut options.uninterpreted_option));
}

fn trim(options: &mut Vec<UninterpretedOption>) {
    options.retain(|option| {
        option.aggregate_value.is_none() && matches!(&option.name[..], [name] if !name.is_extension)
    });
}

/// Formats the error with `Debug`, which includes the line and the column.
fn explain(error: Error) -> String {
    format!("{error:?}").replace(&format!("{ROOT}:"), "line ")
}

pub(super) fn file(sources: &Sources) -> Result<FileDescriptor, String> {
    let mut texts = sources.references.clone();
    texts.push((ROOT.into(), sources.text.clone()));
    let mut compiler = Compiler::with_file_resolver(Texts(texts));
    compiler.open_file(ROOT).map_err(explain)?;
    let pool = compiler.descriptor_pool();
    let is_pair = |entry: &MessageDescriptor| entry.fields().map(|field| field.number()).eq([1, 2]);
    if let Some(entry) = pool.all_messages().find(|each| each.is_map_entry() && !is_pair(each)) {
        return Err(format!("the map entry {} must have the fields 1 and 2", entry.name()));
    }
    let mut file = pool.get_file_by_name(ROOT).ok_or("it is empty")?;
    // As in Confluent's serializers, a file without messages is replaced by the file that it
    // imports publicly.
    while file.messages().len() == 0 {
        let Some(imported) = file.public_dependencies().next() else { break };
        file = imported;
    }
    Ok(file)
}

/// Returns the files that `text` imports, except the built-in ones.
pub(crate) fn imports(text: &str) -> Result<Vec<String>, String> {
    let mut names = parse(ROOT, text).map_err(explain)?.file_descriptor_proto().dependency.clone();
    names.retain(|name| built_in(name).is_err());
    Ok(names)
}
