//! Parses a section of a pipeline or worker file into a config struct.

pub(crate) mod context;
mod error;
mod moment;
mod parse;
mod record_template;
pub(crate) mod registry;
mod shorthand;
mod template;
mod values;

pub use error::ConfigError;
pub use moment::{EndSetting, Moment};
pub use parse::parse;
pub use record_template::RecordTemplate;
pub use shorthand::Shorthand;
pub use template::Template;
pub use values::{ByteSize, Interval, Secret};
