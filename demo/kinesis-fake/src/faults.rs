//! The faults that tests can inject into calls.

/// The calls that the fake handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    DescribeStreamSummary,
    ListShards,
    /// ListShards with a pagination token.
    ListMoreShards,
    GetShardIterator,
    GetRecords,
    DescribeStreamConsumer,
    RegisterStreamConsumer,
    SubscribeToShard,
    PutRecords,
    /// Each event of a subscription. This is not an API call.
    Event,
    /// The AssumeRole call of STS.
    AssumeRole,
}

/// What a call receives instead of its normal response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The normal response. Use it to let some calls succeed before a later fault.
    Spared,
    /// The exception of this name.
    Exception(&'static str),
    /// For an event: an error frame with this code, which has no payload.
    ErrorFrame(&'static str),
    /// A body that stops halfway.
    CutBody,
    /// For a page or an event: no records, even if some are available.
    EmptyPage,
    /// For a page or an event: no records, no next iterator or continuation sequence number, and no
    /// child shards.
    FalseEnd,
    /// For an event: the subscription stays open, and sends nothing more.
    Silence,
    /// For PutRecords: about half of the entries fail.
    SomeEntries,
}

struct Scripted {
    call: Call,
    shard: Option<usize>,
    fault: Fault,
    times: usize,
}

#[derive(Default)]
pub(crate) struct Faults(Vec<Scripted>);

impl Faults {
    pub(crate) fn push(&mut self, call: Call, shard: Option<usize>, fault: Fault, times: usize) {
        self.0.push(Scripted { call, shard, fault, times });
    }

    pub(crate) fn take(&mut self, call: Call, shard: Option<usize>) -> Option<Fault> {
        let applies = |s: &&mut Scripted| {
            s.times > 0 && s.call == call && (s.shard.is_none() || s.shard == shard)
        };
        let scripted = self.0.iter_mut().find(applies)?;
        scripted.times -= 1;
        Some(scripted.fault)
    }

    pub(crate) fn clear(&mut self) -> usize {
        self.0.drain(..).fold(0, |sum, scripted| scripted.times.saturating_add(sum))
    }
}
