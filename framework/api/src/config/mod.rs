//! Reading a section of a pipeline or worker file into a struct.

mod error;
mod moment;
mod parse;
mod shorthand;
mod template;
mod values;

pub use error::ConfigError;
pub use moment::Moment;
pub use parse::parse;
pub use shorthand::Shorthand;
pub use template::Template;
pub use values::{ByteSize, Interval, Secret};
