//! Records as JSON, read and rewritten so that what a later release has added to them survives.
//!
//! A field that this release does not know is ignored. A policy that it cannot read, such as one with a new enum value,
//! counts as not set, and an unknown action grants nothing. A rewrite changes only the parts whose meaning has changed,
//! so all of these are stored again as they were.

use std::time::{SystemTime, UNIX_EPOCH};

use auth::Action;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use settings::Policies;

/// The field of a topic's record that says when it was created. It is not part of the decoded record, so that all the
/// topics that have nothing else can share one value in memory.
const CREATED_MILLIS: &str = "created_millis";

/// The fields that hold independent parts. They are left out of a record while they are empty.
const SECTIONS: [&str; 2] = ["policies", "grants"];

pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json).or_else(|_| {
        let mut record = serde_json::from_slice(json)?;
        remove_unknown_values(&mut record);
        serde_json::from_value(record)
    })
}

fn remove_unknown_values(record: &mut Value) {
    if let Some(Value::Object(policies)) = record.get_mut("policies") {
        policies.retain(|name, policy| Policies::deserialize(json!({ name: policy })).is_ok());
    }
    if let Some(Value::Object(roles)) = record.pointer_mut("/grants/roles") {
        for actions in roles.values_mut().filter_map(Value::as_array_mut) {
            actions.retain(|action| Action::deserialize(action).is_ok());
        }
    }
}

/// The JSON of a topic that is created now.
pub(super) fn encode_new_topic(info: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut record = serde_json::to_value(info)?;
    record[CREATED_MILLIS] = (now.as_millis() as u64).into();
    serde_json::to_vec(&record)
}

pub(super) fn created_millis(json: &[u8]) -> Option<u64> {
    serde_json::from_slice::<Value>(json).ok()?.get(CREATED_MILLIS)?.as_u64()
}

/// Whether `json`, which decodes to `known`, holds anything that this release does not understand.
pub(super) fn has_unknown_parts(json: &[u8], known: &impl Serialize) -> bool {
    let Ok(mut stored) = serde_json::from_slice::<Map<String, Value>>(json) else { return true };
    stored.remove(CREATED_MILLIS);
    serde_json::to_value(known).ok() != Some(Value::Object(stored))
}

/// Applies the difference between `before` and `after` to `json`, which decodes to `before`.
pub(super) fn rewrite<T: Serialize>(json: &[u8], before: &T, after: &T) -> serde_json::Result<Vec<u8>> {
    let mut record: Map<String, Value> = serde_json::from_slice(json)?;
    let fields = |value: &T| {
        let mut fields = Map::deserialize(serde_json::to_value(value)?)?;
        // A section that has lost its last known part may still hold unknown ones.
        for section in SECTIONS.into_iter().filter(|section| record.contains_key(*section)) {
            fields.entry(section).or_insert_with(|| json!({}));
        }
        serde_json::Result::Ok(fields)
    };
    let before = fields(before)?;
    let after = fields(after)?;
    apply_difference(&mut record, &before, after);
    record.retain(|name, value| !(SECTIONS.contains(&name.as_str()) && value.as_object().is_some_and(Map::is_empty)));
    serde_json::to_vec(&record)
}

fn apply_difference(stored: &mut Map<String, Value>, before: &Map<String, Value>, after: Map<String, Value>) {
    stored.retain(|name, _| after.contains_key(name) || !before.contains_key(name));
    for (name, new) in after {
        match (stored.get_mut(&name), before.get(&name), new) {
            (_, Some(old), new) if *old == new => {}
            (Some(Value::Object(stored)), Some(Value::Object(old)), Value::Object(new)) => {
                apply_difference(stored, old, new);
            }
            (_, _, new) => drop(stored.insert(name, new)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::TopicInfo;

    fn check(stored: Value, change: impl FnOnce(&mut TopicInfo), expected: Value) {
        let json = stored.to_string().into_bytes();
        let before: TopicInfo = decode(&json).unwrap();
        let mut after = before.clone();
        change(&mut after);
        let rewritten = rewrite(&json, &before, &after).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&rewritten).unwrap(), expected);
        assert_eq!(decode::<TopicInfo>(&rewritten).unwrap(), after);
    }

    #[test]
    fn unknown_fields_outlive_their_known_neighbours() {
        check(
            json!({"later": [1], "partitions": 2, "policies": {"max_producers": 1, "later": true}}),
            |info| info.policies.max_producers = None,
            json!({"later": [1], "partitions": 2, "policies": {"later": true}}),
        );
        check(json!({"policies": {"max_producers": 1}}), |info| info.policies.max_producers = None, json!({}));
    }

    #[test]
    fn an_unknown_field_of_a_policy_stays_until_that_policy_is_removed() {
        let retention = |minutes| json!({"retentionTimeInMinutes": minutes, "retentionSizeInMB": 1, "later": 3});
        let stored = json!({"policies": {"retention": retention(1)}});
        check(
            stored.clone(),
            |info| info.policies.retention.as_mut().unwrap().minutes = 2,
            json!({"policies": {"retention": retention(2)}}),
        );
        check(stored, |info| info.policies.retention = None, json!({}));
    }

    #[test]
    fn a_policy_with_an_unknown_enum_value_stays_until_it_is_set() {
        let stored = json!({"policies": {"schema_compatibility": "LATER"}});
        check(
            stored.clone(),
            |info| {
                assert_eq!(*info, TopicInfo::default());
                info.policies.max_producers = Some(1);
            },
            json!({"policies": {"schema_compatibility": "LATER", "max_producers": 1}}),
        );
        check(
            stored,
            |info| info.policies.schema_compatibility = Some(settings::Compatibility::Full),
            json!({"policies": {"schema_compatibility": "FULL"}}),
        );
    }

    #[test]
    fn an_unknown_action_stays_until_its_role_is_revoked() {
        check(
            json!({"grants": {"roles": {"a": ["later", "produce"], "b": ["later"]}}}),
            |info| {
                assert_eq!(info.grants.roles["a"], [Action::Produce].into());
                info.grants.roles.remove("b");
            },
            json!({"grants": {"roles": {"a": ["later", "produce"]}}}),
        );
    }

    #[test]
    fn a_damaged_record_is_not_guessed_at() {
        assert!(decode::<TopicInfo>(br#"{"partitions": "many"}"#).is_err());
    }
}
