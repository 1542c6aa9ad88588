//! The transforms' state. Each split has its own, which is committed with the split's position.

mod cell_allocator;
pub(crate) mod cleanup;
pub(crate) mod loader;
mod restored_state;
pub(crate) mod split_state;
mod table;
