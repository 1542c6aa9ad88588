//! How checkpoints are stored, and how they are loaded.

pub(crate) mod format;
pub(crate) mod loader;
#[cfg(feature = "unstable-fuzzing")]
pub mod property_tests;
