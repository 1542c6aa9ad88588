//! Hashes data of any length into a short state key. The hash is part of the stored format.

use sha2::{Digest, Sha256};

/// 128 bits of the SHA-256 of `bytes`, in 22 characters.
pub(super) fn digest(bytes: &[u8]) -> String {
    base64_simd::URL_SAFE_NO_PAD.encode_to_string(&Sha256::digest(bytes)[..16])
}
