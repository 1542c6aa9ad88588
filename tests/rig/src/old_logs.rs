//! Makes a topic's log as long as days of commits would, in seconds.

use std::fs::{self, OpenOptions};
use std::io::{BufWriter, Write};

use crate::Kafka;

/// A batch begins with its offset and its length. Its checksum covers neither.
const OFFSET_BYTES: usize = 8;
const PREFIX_BYTES: usize = 12;
const ATTRIBUTES_LOW_BYTE: usize = 22;
const IS_CONTROL_BATCH: u8 = 0x20;

impl Kafka {
    /// A started broker for one test that never compacts, as a managed one may not for days.
    pub fn without_compaction() -> Self {
        let mut kafka = Self::own(&["log.cleaner.min.compaction.lag.ms=8640000000"]);
        kafka.start();
        kafka
    }

    /// Restarts the broker, and meanwhile repeats the commit marker at the end of the topic's first
    /// partition `count` times. That partition must have one segment, which stays under 2 GiB.
    pub fn repeat_last_marker(&mut self, topic: &str, count: u64) {
        self.process().kill();
        let path = self.folder().join(format!("data/{topic}-0/{:020}.log", 0));
        let log = fs::read(&path).unwrap();
        let mut marker = &log[..];
        loop {
            let length = u32::from_be_bytes(marker[OFFSET_BYTES..PREFIX_BYTES].try_into().unwrap());
            match &marker[PREFIX_BYTES + length as usize..] {
                [] => break,
                rest => marker = rest,
            }
        }
        assert!(marker[ATTRIBUTES_LOW_BYTE] & IS_CONTROL_BATCH != 0, "{topic} ends in no marker");
        let last = u64::from_be_bytes(marker[..OFFSET_BYTES].try_into().unwrap());
        let mut file = BufWriter::new(OpenOptions::new().append(true).open(path).unwrap());
        for offset in last + 1..=last + count {
            file.write_all(&offset.to_be_bytes()).unwrap();
            file.write_all(&marker[OFFSET_BYTES..]).unwrap();
        }
        file.flush().unwrap();
        // After a kill, the broker builds the segment's indexes again.
        self.start();
    }
}
