//! Queues records in a producer without copying their values, which the `rdkafka` crate cannot do.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;
use shardgate_api::{Bytes, Record};

use crate::client::callbacks::Callbacks;
use crate::client::ffi::set_number;

/// A producer, and the record values that it borrows. The field order is the drop order: topic
/// handles must go before the producer, and the values after it.
pub(crate) struct ZeroCopyProducer {
    topics: BTreeMap<Arc<str>, Topic>,
    producer: BaseProducer<Callbacks>,
    lent: Vec<Bytes>,
}

struct Topic(NonNull<c::rd_kafka_topic_t>);

// SAFETY: librdkafka lets any thread use and destroy a topic handle.
unsafe impl Send for Topic {}

impl Drop for Topic {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle, and the producer is dropped later.
        unsafe { c::rd_kafka_topic_destroy(self.0.as_ptr()) }
    }
}

impl std::ops::Deref for ZeroCopyProducer {
    type Target = BaseProducer<Callbacks>;

    fn deref(&self) -> &Self::Target {
        &self.producer
    }
}

impl ZeroCopyProducer {
    pub(crate) fn new(producer: BaseProducer<Callbacks>) -> Self {
        Self { topics: BTreeMap::new(), producer, lent: Vec::new() }
    }

    /// Sets whether delivered records are reported, as failed records always are. Call this only while
    /// no record is in flight.
    pub(crate) fn report_deliveries(&self, is_wanted: bool) {
        let only_errors = if is_wanted { c"false" } else { c"true" };
        set_number(&self.producer, c"delivery.report.only.error", only_errors);
    }

    /// Queues a record. On success, the value is moved out of `record` and kept until it is
    /// delivered.
    pub(crate) fn queue(&mut self, topic: &Arc<str>, record: &mut Record) -> KafkaResult<()> {
        use c::rd_kafka_vtype_t::*;
        let topic = self.topic(topic)?;
        let ((key, key_length), (value, length)) = (raw(&record.key), raw(&record.value));
        // SAFETY: each argument has the type that the tag before it asks for. Key and headers are
        // copied, and the list of headers belongs to the producer once it has taken the record. The
        // value is only read, and stays in `lent` for as long as the producer has the record.
        let code = unsafe {
            let headers = match record.headers.len() {
                0 => ptr::null_mut(),
                count => c::rd_kafka_headers_new(count),
            };
            for header in &record.headers {
                let (name, (value, length)) = (header.name.as_bytes(), raw(&header.value));
                let name_length = name.len() as isize;
                c::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    name_length,
                    value,
                    length as isize,
                );
            }
            #[rustfmt::skip]
            let code = c::rd_kafka_producev(
                self.producer.client().native_ptr(),
                RD_KAFKA_VTYPE_RKT, topic,
                RD_KAFKA_VTYPE_PARTITION, record.partition.unwrap_or(-1),
                RD_KAFKA_VTYPE_KEY, key, key_length,
                RD_KAFKA_VTYPE_VALUE, value, length,
                RD_KAFKA_VTYPE_TIMESTAMP, record.timestamp.unwrap_or(0),
                RD_KAFKA_VTYPE_HEADERS, headers,
                RD_KAFKA_VTYPE_END,
            );
            if code != RD_KAFKA_RESP_ERR_NO_ERROR && !headers.is_null() {
                c::rd_kafka_headers_destroy(headers);
            }
            code
        };
        if code != RD_KAFKA_RESP_ERR_NO_ERROR {
            return Err(KafkaError::MessageProduction(code.into()));
        }
        self.lent.extend(record.value.take());
        Ok(())
    }

    /// Sends queued records without lingering, and waits for up to `time`. Returns whether the
    /// producer has released every record. It releases a record that has a delivery report only when
    /// that report is polled.
    pub(crate) fn flush_step(&mut self, time: Duration) -> bool {
        let producer = self.producer.client().native_ptr();
        // SAFETY: the producer is alive.
        let code = unsafe { c::rd_kafka_flush(producer, time.as_millis() as c_int) };
        // After a failure, an abandoned request might still be sent from these values, so keep
        // them.
        if code == RD_KAFKA_RESP_ERR_NO_ERROR && self.context().reports().undelivered.is_none() {
            self.lent = Vec::new();
        }
        code == RD_KAFKA_RESP_ERR_NO_ERROR
    }

    fn topic(&mut self, name: &Arc<str>) -> KafkaResult<*mut c::rd_kafka_topic_t> {
        if let Some(known) = self.topics.get(name) {
            return Ok(known.0.as_ptr());
        }
        let (producer, text) = (self.producer.client().native_ptr(), CString::new(&**name)?);
        // SAFETY: the producer is alive, the name is copied, and null asks for the default settings.
        let topic = unsafe { c::rd_kafka_topic_new(producer, text.as_ptr(), ptr::null_mut()) };
        let refused = KafkaError::MessageProduction(RDKafkaErrorCode::InvalidArgument);
        self.topics.insert(Arc::clone(name), Topic(NonNull::new(topic).ok_or(refused)?));
        Ok(topic)
    }
}

/// Returns the partition that Java's producer picks for `key`. `count` must be at least 1.
pub(crate) fn java_partition(key: &[u8], count: i32) -> i32 {
    let (topic, opaque) = (ptr::null(), ptr::null_mut());
    // SAFETY: this partitioner reads only the key.
    unsafe {
        c::rd_kafka_msg_partitioner_murmur2(
            topic,
            key.as_ptr().cast(),
            key.len(),
            count,
            opaque,
            opaque,
        )
    }
}

/// Returns a pointer and a length. `None` becomes a null pointer.
fn raw(part: &Option<Bytes>) -> (*const c_void, usize) {
    part.as_ref().map_or((ptr::null(), 0), |bytes| (bytes.as_ptr().cast(), bytes.len()))
}
