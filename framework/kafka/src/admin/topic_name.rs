//! Validates topic names.

use shardgate_api::config::ConfigError;

/// Returns an error if Kafka would refuse `name` as a topic name.
pub fn check_topic_name(name: &str) -> Result<(), ConfigError> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=249).contains(&name.len()) && name.chars().all(is_legal) && name != "." && name != ".."
    {
        return Ok(());
    }
    Err(ConfigError::new("a topic's name has 1 to 249 letters, digits, `.`, `_` or `-`"))
}
