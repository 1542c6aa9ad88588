//! The 128-bit digests by which records are compared.

use shardgate_api::Origin;
use twox_hash::XxHash3_128;

pub(super) type Digest = [u64; 2];

pub(super) struct Digester {
    /// Random, so that two records that collide in one run do not in the next.
    seed: u64,
    buffer: Vec<u8>,
}

impl Digester {
    pub(super) fn new() -> Self {
        Self { seed: fastrand::u64(..), buffer: Vec::new() }
    }

    pub(super) fn of_record<'a>(
        &mut self,
        topic: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Digest {
        // Hashing the value by itself saves copying it.
        let value =
            value.map(|value| XxHash3_128::oneshot_with_seed(self.seed, value).to_ne_bytes());
        self.add(Some(topic.as_bytes()));
        self.add(key);
        self.add(value.as_ref().map(|digest| &digest[..]));
        for (name, value) in headers {
            self.add(Some(name));
            self.add(value);
        }
        self.finish()
    }

    pub(super) fn of_origin(&mut self, split: u64, origin: &Origin) -> Digest {
        self.add(Some(&split.to_ne_bytes()));
        self.add(Some(&origin.offset));
        self.add(origin.part.map(u32::to_ne_bytes).as_ref().map(|part| &part[..]));
        self.finish()
    }

    /// The length comes first, so that no two lists of parts give the same bytes.
    fn add(&mut self, part: Option<&[u8]>) {
        self.buffer.extend(part.map_or(usize::MAX, <[u8]>::len).to_ne_bytes());
        self.buffer.extend(part.unwrap_or_default());
    }

    fn finish(&mut self) -> Digest {
        let digest = XxHash3_128::oneshot_with_seed(self.seed, &self.buffer);
        self.buffer.clear();
        [(digest >> 64) as u64, digest as u64]
    }
}
