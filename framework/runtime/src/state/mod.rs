//! The transforms' state. Each split has its own, which is committed with the split's position.

mod cells;
pub(crate) mod cleanup;
pub(crate) mod loader;
mod restore;
pub(crate) mod table;
