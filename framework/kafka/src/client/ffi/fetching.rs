//! Measures and tunes the fetches of a running consumer, which the `rdkafka` crate cannot do.

use std::ffi::{CStr, CString};
use std::ptr;

use rdkafka::bindings as c;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

use super::set_number;
use crate::client::{AnyClient, Consumer};

/// A setting that librdkafka reads again for each fetch request.
#[derive(Clone, Copy)]
pub(crate) enum Setting {
    /// `fetch.max.bytes`
    MaxBytes,
    /// `fetch.wait.max.ms`
    MaxWaitMillis,
}

impl Setting {
    fn name(self) -> &'static CStr {
        match self {
            Self::MaxBytes => c"fetch.max.bytes",
            Self::MaxWaitMillis => c"fetch.wait.max.ms",
        }
    }

    /// The consumer's current value.
    pub(crate) fn get(self, consumer: &Consumer) -> Option<usize> {
        let mut text = [0_u8; 32];
        let mut size = text.len();
        // SAFETY: the configuration lives as long as the consumer, and at most `size` bytes are written.
        unsafe {
            let configuration = c::rd_kafka_conf(consumer.base().native_ptr());
            let name = self.name().as_ptr();
            c::rd_kafka_conf_get(configuration, name, text.as_mut_ptr().cast(), &mut size);
        }
        CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.parse().ok()
    }

    /// Changes the value for the requests that follow. A value out of range is ignored.
    pub(crate) fn set(self, consumer: &Consumer, value: usize) {
        if let Ok(value) = CString::new(value.to_string()) {
            set_number(consumer, self.name(), &value);
        }
    }
}

/// Makes the consumer count the bytes that [`take_received_bytes`] returns.
pub(crate) fn count_received_bytes(consumer: &Consumer) {
    // Only this debug context logs the size of each response. The `+` keeps the user's contexts.
    set_number(consumer, c"debug", c"+protocol");
}

/// The size of the fetch responses since the last call, before decompression. A poll updates it.
pub(crate) fn take_received_bytes(consumer: &Consumer) -> usize {
    std::mem::take(&mut consumer.base().context().reports().fetched_bytes)
}

/// How many messages and events wait to be polled.
pub(crate) fn queue_length(consumer: &Consumer) -> usize {
    // SAFETY: the consumer is alive. The queue is a new reference, which is checked and released here.
    unsafe {
        let Some(queue) =
            ptr::NonNull::new(c::rd_kafka_queue_get_consumer(consumer.base().native_ptr()))
        else {
            return 0;
        };
        let length = c::rd_kafka_queue_length(queue.as_ptr());
        c::rd_kafka_queue_destroy(queue.as_ptr());
        length
    }
}

/// Returns a partition's end offset from the last fetch response, without a request. A response has
/// the end offset even if it has no room for the partition's records.
pub(crate) fn known_end(consumer: &Consumer, topic: &str, partition: i32) -> Option<i64> {
    let (topic, mut oldest, mut end) = (CString::new(topic).ok()?, 0, 0);
    let client = consumer.base().native_ptr();
    // SAFETY: the consumer and the name are alive, and only the two numbers are written.
    let code = unsafe {
        c::rd_kafka_get_watermark_offsets(client, topic.as_ptr(), partition, &mut oldest, &mut end)
    };
    (code == RD_KAFKA_RESP_ERR_NO_ERROR && end >= 0).then_some(end)
}
