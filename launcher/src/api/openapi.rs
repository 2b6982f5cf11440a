//! The OpenAPI document. Handlers describe themselves, and this adds what they all share.

use serde_json::{Value, json};
use utoipa::PartialSchema;
use utoipa::openapi::OpenApi;

use super::error::ApiError;

pub fn document(with_key: &OpenApi, open: &OpenApi) -> Value {
    let mut whole = with_key.clone();
    whole.merge(open.clone());
    let mut document = json!(whole);
    document["info"] = json!({
        "title": "aenv",
        "version": env!("CARGO_PKG_VERSION"),
        "description": "E2B's control plane, with aenv's additions. What goes to a sandbox's ports is not described.",
    });
    document["components"]["schemas"]["Error"] = json!(ApiError::schema());
    document["components"]["securitySchemes"] =
        json!({ "key": { "type": "apiKey", "in": "header", "name": "X-API-Key" } });
    let error = json!({ "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } });
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            // One handler may serve several paths, so its name will not do.
            let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
            operation["operationId"] =
                std::iter::once(&**method).chain(words).collect::<Vec<_>>().join("_").into();
            operation["tags"] = json!([path.split(['/', '-']).find(|part| !["", "v2", "v3"].contains(part))]);
            operation["responses"]["default"] =
                json!({ "description": "Refused or failed", "content": error });
            operation["security"] =
                if open.paths.paths.contains_key(path) { json!([]) } else { json!([{ "key": [] }]) };
        }
    }
    document
}
