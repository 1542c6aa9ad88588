//! Writes Avro's binary encoding.

use shardgate_api::json::{Json, Object};
use shardgate_api::work;

use super::{Avro, Field, Id, Stored, Type, Union};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::{MAX_BYTES, deeper, too_large};
use crate::codec::scalar::decimal::{self, Digits, MAX_DIGITS};
use crate::codec::scalar::{Raw, Scalar};
use crate::codec::wire::put_zigzag;

/// Limits the attempts to match union branches, which multiply when unions are nested. The largest
/// JSON document has a quarter as many values.
const MAX_STEPS: usize = 4_000_000;
const BYTES_PER_STEP: usize = 256;

pub(super) fn whole(avro: &Avro, json: &Json, out: &mut Vec<u8>) -> CodecResult {
    let tolerance =
        if avro.ignores_unknown { Tolerance::UnknownFields } else { Tolerance::MissingFields };
    Writer { avro, out, steps: 0, tolerance }.value(avro.root, json, 0)
}

/// How far an object may differ from its record type. Each level includes the levels before it.
#[derive(Clone, Copy, PartialEq)]
enum Tolerance {
    None,
    MissingFields,
    UnknownFields,
}

impl Tolerance {
    fn closer(self) -> Option<Self> {
        match self {
            Self::None => None,
            Self::MissingFields => Some(Self::None),
            Self::UnknownFields => Some(Self::MissingFields),
        }
    }
}

struct Writer<'a> {
    avro: &'a Avro,
    out: &'a mut Vec<u8>,
    steps: usize,
    tolerance: Tolerance,
}

impl Writer<'_> {
    fn value(&mut self, id: Id, json: &Json, depth: usize) -> CodecResult {
        self.steps += 1;
        work::spend(1);
        if self.steps > MAX_STEPS {
            return Err(CodecError::limit(format!("takes more than {MAX_STEPS} attempts to fit")));
        }
        if self.out.len() > MAX_BYTES {
            return Err(too_large());
        }
        match (&self.avro.types[id], json) {
            (Type::Null, Json::Null) => {}
            (Type::Scalar(scalar, stored), _) => self.scalar(*scalar, *stored, json)?,
            (Type::BigDecimal, _) => {
                let (digits, mut inner) = (Digits::of(json)?, Vec::new());
                put_bytes(&digits.unscaled(MAX_DIGITS, digits.scale)?, &mut inner);
                put_zigzag(digits.scale, &mut inner);
                put_bytes(&inner, self.out);
            }
            (Type::Enum(symbols), Json::String(text)) => {
                let index = symbols.iter().position(|symbol| symbol == text);
                put_zigzag(
                    index.ok_or_else(|| CodecError::new("is none of its enum's symbols"))? as i64,
                    self.out,
                );
            }
            (Type::Union(union), _) => self.union_or_named_branch(union, json, depth)?,
            (Type::Record(fields), Json::Object(object)) => {
                self.record(fields, object, deeper(depth)?)?
            }
            (Type::Array(id), Json::Array(items)) => {
                let depth = deeper(depth)?;
                put_zigzag(items.len() as i64, self.out);
                for (index, item) in items.iter().enumerate() {
                    self.value(*id, item, depth)
                        .map_err(|codec_error| codec_error.in_item(index))?;
                }
                self.out.extend((!items.is_empty()).then_some(0));
            }
            (Type::Map(id), Json::Object(entries)) => {
                let depth = deeper(depth)?;
                put_zigzag(entries.len() as i64, self.out);
                for (key, value) in entries.iter() {
                    put_bytes(key.as_bytes(), self.out);
                    self.value(*id, value, depth)
                        .map_err(|codec_error| codec_error.in_field(key))?;
                }
                self.out.extend((!entries.is_empty()).then_some(0));
            }
            (Type::Null, _) => return Err(CodecError::expected("null", json)),
            (Type::Enum(_), _) => return Err(CodecError::expected("a string", json)),
            (Type::Array(_), _) => return Err(CodecError::expected("an array", json)),
            (Type::Record(_) | Type::Map(_), _) => {
                return Err(CodecError::expected("an object", json));
            }
        }
        Ok(())
    }

    fn scalar(&mut self, scalar: Scalar, stored: Stored, json: &Json) -> CodecResult {
        match (scalar.to_raw(json)?, stored) {
            (Raw::Bool(flag), _) => self.out.push(flag.into()),
            (Raw::Int(int), _) => put_zigzag(int, self.out),
            (Raw::Float(float), _) => self.out.extend(float.to_le_bytes()),
            (Raw::Double(float), _) => self.out.extend(float.to_le_bytes()),
            (Raw::Bytes(bytes), Stored::Fixed(length)) => {
                self.out.extend(decimal::widened(&bytes, length)?)
            }
            (Raw::Bytes(bytes), _) => put_bytes(&bytes, self.out),
        }
        Ok(())
    }

    fn record(&mut self, fields: &[Field], object: &Object, depth: usize) -> CodecResult {
        let mut found = 0;
        for field in fields {
            // Fast path: fields usually come in the order of the schema.
            let next = object.at(found).filter(|(name, _)| **name == field.name);
            let given = next.map(|(_, value)| value).or_else(|| object.get(&field.name));
            found += usize::from(given.is_some());
            let written = match given.or(field.default.as_ref()) {
                _ if given.is_none() && self.tolerance == Tolerance::None => {
                    Err(CodecError::missing())
                }
                Some(value) => self.value(field.id, value, depth),
                None if self.avro.is_nullable(field.id) => self.value(field.id, &Json::Null, depth),
                None => Err(CodecError::missing()),
            };
            written.map_err(|codec_error| codec_error.in_field(&field.name))?;
        }
        if found == object.len() || self.tolerance == Tolerance::UnknownFields {
            return Ok(());
        }
        let unknown =
            object.iter().find(|(name, _)| fields.iter().all(|field| field.name != **name));
        unknown.map_or(Ok(()), |(name, _)| Err(CodecError::unknown(name)))
    }

    /// Writes a union. A value that matches no branch directly may name one as `{NAME: VALUE}`, as
    /// in Avro's JSON encoding.
    fn union_or_named_branch(&mut self, union: &Union, json: &Json, depth: usize) -> CodecResult {
        let named = match json {
            Json::Object(object) if object.len() == 1 && union.branches.len() > 1 => object.at(0),
            _ => None,
        };
        let named = named.and_then(|(name, value)| {
            Some((union.names.iter().position(|own| **own == **name)?, value))
        });
        let Some((index, value)) = named else { return self.union(union, json, depth) };
        // At full tolerance, `{NAME: VALUE}` would match any record type whose fields have
        // defaults.
        let tolerance = self.tolerance;
        self.tolerance =
            if tolerance == Tolerance::None { tolerance } else { Tolerance::MissingFields };
        let written = self.union(union, json, depth);
        self.tolerance = tolerance;
        if !written.as_ref().is_err_and(|codec_error| !codec_error.is_limit()) {
            return written;
        }
        put_zigzag(index as i64, self.out);
        self.value(union.branches[index], value, deeper(depth)?)
    }

    /// Fails if `json` also matches a branch other than `chosen`, and would have a different
    /// meaning there.
    fn check_unambiguous(
        &mut self,
        union: &Union,
        chosen: usize,
        json: &Json,
        depth: usize,
    ) -> CodecResult {
        let (types, end) = (&self.avro.types, self.out.len());
        let is_rival = |other: &Type| match (&types[union.branches[chosen]], other) {
            (Type::Record(_), Type::Record(_)) => true,
            // `decode` also represents these types as strings.
            (Type::Scalar(..), Type::Scalar(scalar, _)) => {
                matches!(json, Json::String(_))
                    && (scalar.is_time()
                        || matches!(scalar, Scalar::Bytes(_) | Scalar::Uuid | Scalar::Duration))
            }
            _ => false,
        };
        for &other in union.order.iter().skip_while(|index| **index != chosen).skip(1) {
            if !is_rival(&types[union.branches[other]]) {
                continue;
            }
            let written = self.value(union.branches[other], json, depth);
            self.steps += (self.out.len() - end) / BYTES_PER_STEP;
            self.out.truncate(end);
            match written {
                Err(codec_error) if codec_error.is_limit() => return Err(codec_error),
                Err(_) => {}
                Ok(()) => {
                    let [one, other] = [chosen, other].map(|index| &union.names[index]);
                    // A limit error stops an enclosing union from trying its other branches.
                    return Err(CodecError::limit(format!(
                        "is ambiguous: it fits both {one} and {other} of its union. Name the branch, as in {{\"{one}\": VALUE}}"
                    )));
                }
            }
        }
        Ok(())
    }

    fn union(&mut self, union: &Union, json: &Json, depth: usize) -> CodecResult {
        let Union { branches, order, .. } = union;
        let takes_objects =
            |id: &&Id| matches!(self.avro.types[**id], Type::Record(_) | Type::Map(_));
        // The branch that an object fits most closely wins.
        if let Some(closer) = self.tolerance.closer()
            && matches!(json, Json::Object(_))
            && branches.iter().filter(takes_objects).count() > 1
        {
            let tolerance = std::mem::replace(&mut self.tolerance, closer);
            let written = self.union(union, json, depth);
            self.tolerance = tolerance;
            if !written.as_ref().is_err_and(|codec_error| !codec_error.is_limit()) {
                return written;
            }
        }
        let (start, mut misfits) = (self.out.len(), Vec::new());
        for &index in order {
            if matches!(self.avro.types[branches[index]], Type::Null) != matches!(json, Json::Null)
            {
                continue;
            }
            put_zigzag(index as i64, self.out);
            match self.value(branches[index], json, depth) {
                Err(codec_error) if !codec_error.is_limit() => misfits.push(codec_error),
                done => {
                    return done.and_then(|()| self.check_unambiguous(union, index, json, depth));
                }
            }
            self.steps += (self.out.len() - start) / BYTES_PER_STEP;
            self.out.truncate(start);
        }
        let is_alone = misfits.len() == 1;
        let deepest = misfits.into_iter().rev().max_by_key(CodecError::depth);
        Err(deepest.filter(|codec_error| is_alone || codec_error.depth() > 0).unwrap_or_else(
            || CodecError::new(format!("is {} that fits no type of its union", json.kind())),
        ))
    }
}

pub(super) fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    put_zigzag(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}
