//! Keeps a schema right after a transform has replaced its value.

use std::sync::Arc;

use super::{Fields, Schema, Type};
use crate::json::{Json, Object};

/// A moved value is looked for among this many fields of the old object.
const MAX_SEARCHED_FIELDS: usize = 256;

impl Schema {
    /// The schema of `new`, which a transform has made from `old`. A part keeps its type if it is
    /// untouched, has only moved, or certainly still fits. The type of any other part is unknown.
    pub(crate) fn after_change(&self, old: &Json, new: &Json) -> Self {
        if let Some(moved) = self.of_moved(old, new) {
            return moved.clone();
        }
        let kind = match (self.kind(), old, new) {
            // A value that was computed from a placeholder means nothing either.
            _ if self.is_unchanged() || old == new => return self.clone(),
            (_, _, Json::Number(number)) if let Some((_, kind)) = number.as_time() => kind.into(),
            (_, _, Json::Null) => return self.required(false),
            (Type::Variant, ..) | (Type::String, _, Json::String(_)) => return self.clone(),
            (Type::Boolean, _, Json::Bool(_)) => return self.clone(),
            (Type::Int16 | Type::Int32 | Type::Int64 | Type::Float64, _, Json::Number(number))
                if self.kind().widened_for(number).as_ref() == Some(self.kind()) =>
            {
                return self.clone();
            }
            (Type::Struct(fields), Json::Object(old_fields), Json::Object(new_fields)) => {
                let fields = self.fields_after_change(fields, old, old_fields, new_fields);
                return self.with_kind(Type::Struct(fields));
            }
            (Type::Map(item), Json::Object(old), Json::Object(new)) => {
                let pairs = new.iter().map(|(name, value)| (old.get(name), value));
                item.after_changes(pairs).map_or(Type::Unknown, Type::Map)
            }
            (Type::Array(item), Json::Array(old), Json::Array(new)) => {
                let mut rest = old.iter();
                if new.iter().all(|kept| rest.any(|item| item == kept)) {
                    return self.clone();
                }
                let pairs = new.iter().enumerate().map(|(index, value)| (old.get(index), value));
                item.after_changes(pairs).map_or(Type::Unknown, Type::Array)
            }
            _ => Type::Unknown,
        };
        if kind == Type::Unknown { Self::unknown().clone() } else { Self::new(kind) }
    }

    /// The schema of the field of `old` of which `new` is a clone.
    fn of_moved(&self, old: &Json, new: &Json) -> Option<&Self> {
        let Json::Object(old) = old else { return None };
        let mut searched = old.iter().take(MAX_SEARCHED_FIELDS);
        self.field(searched.find(|(_, value)| value.is_clone_of(new))?.0)
    }

    fn fields_after_change(
        &self,
        fields: &Fields,
        old: &Json,
        old_fields: &Object,
        new_fields: &Object,
    ) -> Fields {
        let present = new_fields.iter().map(|(name, value)| {
            let before = old_fields.get(name);
            let own = fields.get(name).unwrap_or(Self::unknown());
            let field = match before {
                Some(before) if before == value => own.clone(),
                _ => match self.of_moved(old, value) {
                    Some(moved) => moved.clone(),
                    None => own.after_change(before.unwrap_or(&Json::Null), value),
                },
            };
            (fields.shared_name(name), field)
        });
        let unset = fields
            .iter()
            .filter(|(name, _)| old_fields.get(name).is_none() && new_fields.get(name).is_none());
        present.chain(unset.map(|(name, field)| (Arc::clone(name), field.clone()))).collect()
    }

    /// The schema that all items have after their changes, if they agree.
    fn after_changes<'a>(
        &self,
        pairs: impl Iterator<Item = (Option<&'a Json>, &'a Json)>,
    ) -> Option<Self> {
        let mut schemas =
            pairs.map(|(old, new)| self.after_change(old.unwrap_or(&Json::Null), new));
        let first = schemas.next().unwrap_or_else(|| self.clone());
        schemas.all(|other| other == first).then_some(first)
    }
}
