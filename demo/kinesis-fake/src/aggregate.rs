//! Writes KPL aggregates.

use md5::{Digest, Md5};

/// Packs `(partition key, data)` pairs into one aggregate.
pub fn aggregate<K: AsRef<str>, D: AsRef<[u8]>>(records: &[(K, D)]) -> Vec<u8> {
    let mut keys: Vec<&str> = Vec::new();
    let mut entries = Vec::new();
    for (key, data) in records {
        let index = keys.iter().position(|known| *known == key.as_ref()).unwrap_or_else(|| {
            keys.push(key.as_ref());
            keys.len() - 1
        });
        let mut entry = vec![1 << 3];
        varint(&mut entry, index);
        field(&mut entry, 3, data.as_ref());
        field(&mut entries, 3, &entry);
    }
    let mut message = Vec::new();
    for key in keys {
        field(&mut message, 1, key.as_bytes());
    }
    message.append(&mut entries);
    seal(&message)
}

/// Adds an aggregate's magic number and MD5 digest to any message.
pub fn seal(message: &[u8]) -> Vec<u8> {
    [&[0xF3, 0x89, 0x9A, 0xC2], message, &Md5::digest(message)].concat()
}

fn field(out: &mut Vec<u8>, number: u8, bytes: &[u8]) {
    out.push(number << 3 | 2);
    varint(out, bytes.len());
    out.extend_from_slice(bytes);
}

fn varint(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}
