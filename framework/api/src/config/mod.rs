//! Reading a section of a pipeline or worker file into a struct.

mod error;
mod list;
mod parse;
mod shorthand;
mod template;
mod values;

pub use error::ConfigError;
pub use list::List;
pub use parse::parse;
pub use shorthand::Shorthand;
pub use template::Template;
pub use values::{ByteSize, Interval, Secret};
