//! Runs one scenario by polling and by fan-out.

use serde_json::json;
use shardgate_kinesis_fake::Call;
use shardgate_test_rig::Rig;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Polling,
    FanOut,
}

impl Mode {
    pub fn rig(self, shards: usize) -> Rig {
        self.apply(crate::rig(shards))
    }

    pub fn apply(self, mut rig: Rig) -> Rig {
        rig.source(json!({ "mode": if self == Self::Polling { "polling" } else { "fan_out" } }));
        rig
    }

    /// The call that opens a shard at a position.
    pub fn open(self) -> Call {
        if self == Self::Polling { Call::GetShardIterator } else { Call::SubscribeToShard }
    }

    /// What brings each page.
    pub fn read(self) -> Call {
        if self == Self::Polling { Call::GetRecords } else { Call::Event }
    }
}

/// Makes two tests of each function that takes a [`Mode`].
macro_rules! in_both_modes {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[test]
            fn polling() {
                super::$scenario($crate::modes::Mode::Polling);
            }

            #[test]
            fn fan_out() {
                super::$scenario($crate::modes::Mode::FanOut);
            }
        }
    )+};
}

pub(crate) use in_both_modes;
