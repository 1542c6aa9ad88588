//! Declares the schema keys once, for the configs of `decode`, `encode` and Parquet.
//!
//! A shared struct with `#[serde(flatten)]` would not work. Flattening is incompatible with
//! `deny_unknown_fields`, and with the config parser's conversion of text to numbers and booleans.

/// Defines a config struct with the listed schema keys, and its method `into_schema_keys`.
///
/// The `@key` rules give each key's type and default. They also give the key's description if that
/// is the same for every config. Otherwise the caller writes the description above the key's name.
/// Messages and the JSON schema show the keys in the caller's order. Ordinary fields can follow in
/// `with { ... }`.
macro_rules! schema_config {
    (@key format $state:tt) => {
        schema_config!(@add $state
            /// The schema's format. Default: what the registry says, or the extension of `schema_file`.
            Option<$crate::codec::Format>
        );
    };
    (@key apply_to $state:tt) => {
        schema_config!(@add $state
            #[serde(default)]
            $crate::schema::Part
        );
    };
    (@key registry $state:tt) => {
        schema_config!(@add $state
            Option<$crate::registry::RegistryKeys>
        );
    };
    (@key subject $state:tt) => {
        schema_config!(@add $state
            Option<shardgate_api::config::Template>
        );
    };
    (@key version $state:tt) => {
        schema_config!(@add $state
            /// The version of the subject. Default: `latest`.
            Option<$crate::registry::Version>
        );
    };
    (@key schema_file $state:tt) => {
        schema_config!(@add $state
            Option<String>
        );
    };
    (@key schema $state:tt) => {
        schema_config!(@add $state
            /// The schema's text, as an alternative to `schema_file`.
            Option<String>
        );
    };
    (@key references $state:tt) => {
        schema_config!(@add $state
            /// Other schemas that the schema references.
            #[serde(default)]
            Vec<$crate::schema::ReferenceKeys>
        );
    };
    (@key register $state:tt) => {
        schema_config!(@add $state
            /// Whether to register the given or derived schema if the subject lacks it. Default: true.
            Option<bool>
        );
    };
    (@key derive $state:tt) => {
        schema_config!(@add $state
            /// Whether to derive the schema from each record's types, and register it. Needs a `registry` and a `format`.
            #[serde(default)]
            bool
        );
    };
    (@key id_in $state:tt) => {
        schema_config!(@add $state
            /// Where a record names its schema in Confluent's registry. Default: `prefix`.
            #[serde(default)]
            $crate::schema::IdIn
        );
    };
    (@key message $state:tt) => {
        schema_config!(@add $state
            /// The Protobuf message type. Default: the schema's first.
            Option<String>
        );
    };
    (@key on_unknown_field $state:tt) => {
        schema_config!(@add $state
            #[serde(default)]
            $crate::schema::OnUnknownField
        );
    };

    // Looks up the next listed key. `$done` holds the fields that are already complete.
    (@next $head:tt $done:tt $(#[$doc:meta])* $key:ident, $($rest:tt)*) => {
        schema_config!(@key $key [$head $done [$(#[$doc])*] $key [$($rest)*]]);
    };

    // Appends that key's field to `$done`.
    (@add
        [$head:tt [$($done:tt)*] [$($doc:tt)*] $key:ident [$($rest:tt)*]]
        $(#[$attribute:meta])* $type:ty
    ) => {
        schema_config!(@next $head [$($done)* { $($doc)* $(#[$attribute])* $key: $type }] $($rest)*);
    };

    // No key is left, so define the struct.
    (@next
        [$(#[$meta:meta])* $visibility:vis struct $name:ident { $($own:tt)* }]
        [$({ $(#[$attribute:meta])* $key:ident: $type:ty })*]
    ) => {
        $(#[$meta])*
        $visibility struct $name {
            $($(#[$attribute])* $key: $type,)*
            $($own)*
        }

        impl $name {
            fn into_schema_keys(self) -> $crate::schema::SchemaKeys {
                $crate::schema::SchemaKeys { $($key: self.$key,)* ..Default::default() }
            }
        }
    };

    // The entry point.
    (
        $(#[$meta:meta])* $visibility:vis struct $name:ident { $($keys:tt)* }
        $(with { $($own:tt)* })?
    ) => {
        schema_config!(@next [$(#[$meta])* $visibility struct $name { $($($own)*)? }] [] $($keys)*);
    };
}

pub(crate) use schema_config;
