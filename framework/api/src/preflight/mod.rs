//! What a connector reports before its pipeline runs, for `shardgate check` and
//! `shardgate resources`.

mod checklist;
mod need;

pub use self::checklist::{Checklist, Finding};
pub use self::need::{Need, NeedKind};
