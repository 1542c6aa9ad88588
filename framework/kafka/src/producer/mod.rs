//! Producers: the transactional producer of a task, and the appender, which uses no transactions.

pub(crate) mod appender;
pub(crate) mod record_size;
mod stopwatch;
mod thread;
pub(crate) mod transactional;
mod zero_copy;

pub(crate) use self::thread::ProducerThread;
