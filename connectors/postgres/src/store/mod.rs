//! The sink's own tables, for checkpoints and dead letters.

pub(crate) mod checkpoint_tables;
pub(crate) mod dead_letters;
