//! Argument schemas in the plain form that every provider accepts.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

pub(crate) fn of<A: JsonSchema>() -> String {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.meta_schema = None;
        settings.inline_subschemas = true;
    });
    let mut schema = settings.with_transform(RecursiveTransform(simplify)).into_generator().into_root_schema_for::<A>();
    schema.remove("title");
    schema.remove("description");
    schema.ensure_object().entry("properties").or_insert_with(|| Value::Object(Default::default()));
    schema.as_value().to_string()
}

/// An optional argument is one that is not required; it need not also be nullable.
fn simplify(schema: &mut Schema) {
    let Some(fields) = schema.as_object_mut() else { return };
    fields.shift_remove("format");
    if let Some(kind) = fields.get_mut("type")
        && let Some([only, null]) = kind.as_array().map(Vec::as_slice)
        && null == "null"
    {
        *kind = only.clone();
    }
}

/// A name that every provider accepts. One that is too long keeps its start, and a hash to tell it from others.
#[cfg(any(feature = "mcp", feature = "plugins"))]
pub(crate) fn tool_name(name: &str) -> String {
    let clean: String = name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    if (1..=64).contains(&clean.len()) {
        clean
    } else {
        format!("{clean:.55}_{:.8}", blake3::hash(name.as_bytes()).to_hex().as_str())
    }
}

/// Someone else's schema with an object at its root, as providers demand. Definitions stay where references expect them.
#[cfg(any(feature = "mcp", feature = "plugins"))]
pub(crate) fn portable(schema: Value) -> Value {
    let Value::Object(mut root) = schema else { return serde_json::json!({"type": "object", "properties": {}}) };
    let (whole, mut properties) = (Value::Object(root.clone()), serde_json::Map::new());
    let alternatives = ["oneOf", "anyOf", "allOf"].into_iter().filter_map(|key| whole[key].as_array()).flatten();
    for part in alternatives.chain([&whole]) {
        let referred = part["$ref"].as_str().and_then(|target| whole.pointer(target.strip_prefix('#')?));
        for (name, property) in
            referred.into_iter().chain([part]).filter_map(|part| part["properties"].as_object()).flatten()
        {
            let known = properties.entry(name).or_insert_with(|| property.clone());
            if known != property {
                *known = serde_json::json!({"anyOf": [known.take(), property]});
            }
        }
    }
    root.retain(|key, _| !["oneOf", "anyOf", "allOf", "$ref", "$schema"].contains(&key.as_str()));
    root.extend([("type".into(), "object".into()), ("properties".into(), properties.into())]);
    root.into()
}
