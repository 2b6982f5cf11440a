//! Reads JSON as Docker does. Go matches field names in any case and takes `null` for "not set", so
//! documents that people or scripts wrote come in all those forms and work.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// `T` sees every key in lower case, and no field that is `null`.
pub fn from_loose_json<T: DeserializeOwned>(document: &[u8]) -> serde_json::Result<T> {
    serde_json::from_value(normal(serde_json::from_slice(document)?))
}

fn normal(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let set = fields.into_iter().filter(|(_, value)| !value.is_null());
    set.map(|(key, value)| (key.to_ascii_lowercase(), normal(value))).collect()
}
