//! The position at which a partition resumes. This type is part of the stored format.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = r#"expected {"offset": NUMBER}"#)]
pub(super) enum Position {
    At {
        /// The offset of the next record, as in a consumer group.
        #[serde(alias = "kafka_offset")]
        offset: i64,
        /// A recreated topic reuses its name and offsets, but has a new id.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        topic_id: Option<String>,
    },
    /// A topic's start offsets, by partition. A partition without an offset is read from its
    /// beginning.
    Start {
        offsets: Vec<Option<i64>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        topic_id: Option<String>,
    },
}

impl Position {
    pub(super) fn of(self, partition: i32) -> (Option<i64>, Option<String>) {
        match self {
            Self::At { offset, topic_id } => (Some(offset), topic_id),
            Self::Start { offsets, topic_id } => {
                let offset = offsets.get(partition as usize).copied().flatten();
                (offset, offset.and(topic_id))
            }
        }
    }
}

/// Places a partition on the ring that is divided among tasks. The partition number's bits are
/// reversed, so that added partitions halve the gaps on the ring.
pub(super) fn placement(topic: &str, partition: i32) -> u32 {
    (partition as u32).reverse_bits().wrapping_add(crc32fast::hash(topic.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_forms_are_read_and_written_unchanged() {
        for text in [r#"{"offset":7}"#, r#"{"offset":7,"topic_id":"a"}"#, r#"{"offsets":[7,null]}"#]
        {
            let position: Position = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string(&position).unwrap(), text);
            assert_eq!(position.of(0).0, Some(7));
        }
        assert!(serde_json::from_str::<Position>(r#"{"ofset":7}"#).is_err());
        assert_eq!([0, 1].map(|partition| placement("a", partition)), [0xe8b7_be43, 0x68b7_be43]);
    }
}
