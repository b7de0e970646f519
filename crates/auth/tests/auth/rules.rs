use auth::{Facts, Grants, Operation, allows};
use names::TopicName;
use serde_json::{Value, json};
use settings::Settings;

fn grants(json: Value) -> Grants {
    serde_json::from_value(json).unwrap()
}

/// The names of all that the role may do.
fn rights(role: &str, facts: Facts<'_>, has_wildcards: bool) -> String {
    let mut settings = Settings::default();
    settings.authorization_enabled = true;
    settings.authorization_allow_wildcards_matching = has_wildcards;
    settings.super_user_roles = vec!["root".into()];
    let topic = TopicName::parse("t").unwrap();
    let operations = [
        ("super", Operation::SuperUser),
        ("administer", Operation::Administer(topic.namespace().tenant())),
        ("list", Operation::ListTopics(topic.namespace())),
        ("clear", Operation::ConsumeNamespace(topic.namespace(), Some("s"))),
        ("lookup", Operation::Lookup(&topic)),
        ("produce", Operation::Produce(&topic)),
        ("read", Operation::Consume(&topic, None)),
        ("subscribe", Operation::Consume(&topic, Some("s"))),
    ];
    let allowed = operations.into_iter().filter(|(_, operation)| allows(&settings, role, *operation, &facts));
    allowed.map(|(name, _)| name).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_rank_has_its_rights_and_no_more() {
    let none = Facts::default();
    let mut admin = Facts::default();
    admin.is_tenant_admin = true;
    assert_eq!(rights("root", none, false), "super administer list clear lookup produce read subscribe");
    assert_eq!(rights("boss", admin, false), "administer list clear lookup produce read subscribe");
    assert_eq!([rights("visitor", none, true), rights("", none, true), rights("Root", none, true)], ["", "", ""]);
}

#[test]
fn a_grant_opens_one_side_at_its_own_level() {
    let given = grants(json!({"roles": {"writer": ["produce"], "reader": ["consume"], "other": ["functions"]}}));
    let mut on_namespace = Facts::default();
    on_namespace.namespace = Some(&given);
    let all = |facts| ["writer", "reader", "other"].map(|role| rights(role, facts, false));
    assert_eq!(all(on_namespace), ["list lookup produce", "list clear lookup read subscribe", ""]);
    let mut on_topic = Facts::default();
    on_topic.topic = Some(&given);
    assert_eq!(all(on_topic), ["lookup produce", "lookup read subscribe", ""]);
}

#[test]
fn a_reserved_subscription_needs_both_grants() {
    let given = grants(json!({"roles": {"a": ["consume"], "b": ["consume"]}, "subscriptions": {"s": ["a", "c"]}}));
    let mut facts = Facts::default();
    facts.namespace = Some(&given);
    assert_eq!(
        ["a", "b", "c"].map(|role| rights(role, facts, false)),
        ["list clear lookup read subscribe", "list lookup read", ""]
    );
}

#[test]
fn a_subscription_stays_closed_after_its_last_role_is_revoked() {
    let may_subscribe = |given: &Grants| {
        let mut facts = Facts::default();
        facts.namespace = Some(given);
        ["a", "b", ""].map(|role| rights(role, facts, true).contains("subscribe"))
    };
    // An empty set is what earlier versions store for a subscription that is open.
    let mut given = grants(json!({"roles": {"*": ["consume"]}, "subscriptions": {"s": []}}));
    given.revoke_subscription("s", "a");
    assert_eq!((may_subscribe(&given), json!(given.reserved_subscriptions())), ([true; 3], json!({})));
    given.reserve_subscription("s", ["a".to_owned()].into());
    assert_eq!(may_subscribe(&given), [true, false, false]);
    given.revoke_subscription("s", "a");
    let stored = grants(json!(given));
    assert_eq!((may_subscribe(&stored), json!(stored.reserved_subscriptions())), ([false; 3], json!({"s": []})));
}

#[test]
fn a_star_matches_only_when_wildcards_are_on_and_only_at_an_end() {
    let given = grants(json!({"roles": {"team-*": ["produce"], "*.org": ["produce"], "a*z": ["produce"]}}));
    let mut facts = Facts::default();
    facts.topic = Some(&given);
    let matched = |on| ["team-1", "x.org", "my-team-1", "abz", "*"].map(|role| !rights(role, facts, on).is_empty());
    assert_eq!((matched(true), matched(false)), ([true, true, false, false, false], [false; 5]));
}
