//! What a cluster of workers keeps in Kafka: a consumer group that assigns tasks, and compacted
//! topics that hold the definitions and the statuses.

mod group;
mod table;

pub use self::group::{Assignment, Group, Lease};
pub use self::table::{Cell, Contents, Loading, Table};
