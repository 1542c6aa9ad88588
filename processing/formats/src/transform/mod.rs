//! The `decode` and `encode` transforms.

mod decode;
mod encode;

pub(crate) use self::decode::DecodeConfig;
pub(crate) use self::encode::EncodeConfig;
