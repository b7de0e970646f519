use settings::{Loader, Provider, Settings};

use crate::load;

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = "brokerServicePort=7000\nsuperUserRoles=zoë,ops\n";
    let expected = load(plain).unwrap().settings;
    assert_eq!(
        (expected.broker_service_port, &expected.super_user_roles[..]),
        (Some(7000), &["zoë".into(), "ops".into()][..])
    );
    let marked = format!("\u{feff}{plain}");
    let forms: [Vec<u8>; 14] = [
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        plain.trim_end().into(),
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        plain.chars().map(|c| c as u8).collect(),
        "  brokerServicePort \t= 7000\u{a0}\n\n! note\nsuperUserRoles : zoë , ops,\n".into(),
        "BROKER_SERVICE_PORT=7000\nsuperuserroles zo\\u00eb,ops".into(),
        "brokerServicePort=\"7000\" # the port\nsuperUserRoles='zoë,ops'".into(),
        "brokerServicePort=7000 # the port\nsuperUserRoles=[\"zoë\", \"ops\"]".into(),
        "brokerServicePort=7000\nsuperUserRoles=zoë,\\\r\n    ops".into(),
        "brokerServicePort=junk\nsuperUserRoles=zoë,ops\nbrokerServicePort=7000".into(),
        "# a comment does not continue \\\nbrokerServicePort=7000\nsuperUserRoles=zoë,ops".into(),
    ];
    for form in forms {
        let loaded = load(&form).unwrap();
        assert_eq!((&loaded.settings, loaded.ignored.len()), (&expected, 0), "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn a_value_keeps_its_own_signs() {
    let settings =
        load("tokenSecretKey=data:;base64,a+b/c==\nanonymousUserRole=a#b\ntlsKeyFilePath=C\\:\\certs\\new.key")
            .unwrap()
            .settings;
    assert_eq!(settings.token_secret_key.unwrap().expose(), "data:;base64,a+b/c==");
    assert_eq!(settings.anonymous_user_role.unwrap(), "a#b");
    assert_eq!(settings.tls_key_file_path.unwrap().to_str(), Some(r"C:\certs\new.key"));
}

#[test]
fn an_empty_value_is_none_or_else_the_default() {
    let settings = load("brokerServicePort=\nclusterName=\nnumIOThreads=\nmaxMessageSize= # unset").unwrap().settings;
    assert_eq!(
        (settings.broker_service_port, &*settings.cluster_name, settings.max_message_size),
        (None, "standalone", 5 << 20)
    );
}

#[test]
fn pulsars_ways_to_say_no_limit_work() {
    let settings =
        load("maxProducersPerTopic=-1\nhttpMaxRequestSize=-1\nmaxNumPartitionsPerPartitionedTopic=0").unwrap().settings;
    assert_eq!(settings, Settings::default());
}

#[test]
fn an_argument_wins_over_the_environment_which_wins_over_the_file() {
    let mut loader = Loader::new();
    loader.file("b.conf", b"maxTenants=1\nmaxProducersPerTopic=1\nmaxConsumersPerTopic=1").unwrap();
    let variables =
        [("PULSAR_PREFIX_maxProducersPerTopic", "2"), ("PULSAR_PREFIX_maxConsumersPerTopic", "2"), ("maxTenants", "9")];
    loader.environment(variables).unwrap();
    loader.argument("maxConsumersPerTopic=3").unwrap();
    let settings = loader.finish().unwrap().settings;
    assert_eq!([settings.max_tenants, settings.max_producers_per_topic, settings.max_consumers_per_topic], [1, 2, 3]);
}

#[test]
fn one_warning_names_the_ignored_keys_and_never_their_values() {
    let loaded = load("tlsKeyStorePassword=hunter2\nmaxTenant=1\njournalSyncData=false").unwrap();
    let keys = "maxTenant (did you mean maxTenants?), tlsKeyStorePassword, journalSyncData";
    assert_eq!(loaded.warning().unwrap(), format!("these settings have no effect here: {keys}"));
    assert_eq!(load("").unwrap().warning(), None);
}

#[test]
fn a_provider_goes_by_either_name() {
    let file = "authenticationProviders=org.apache.pulsar.broker.authentication.AuthenticationProviderBasic, Token";
    assert_eq!(load(file).unwrap().settings.authentication_providers, [Provider::Basic, Provider::Token]);
}

#[test]
fn no_listing_shows_a_secret() {
    let mut settings = Settings::default();
    let secrets = ["tokenSecretKey", "basicAuthConf", "metadataStorePassword", "brokerClientAuthenticationParameters"];
    secrets.iter().for_each(|key| settings.set(key, "hunter2").unwrap());
    let shown = format!("{settings:?} {:?} {:?}", settings.list().collect::<Vec<_>>(), settings.get("tokenSecretKey"));
    assert!(shown.contains("********") && !shown.contains("hunter2"));
}

#[test]
fn a_listing_reads_back_as_the_same_settings() {
    let settings = load("advertisedListeners=out:pulsar://[::1]:1,out:http://a:2\nbacklogQuotaDefaultLimitGB=0.5")
        .unwrap()
        .settings;
    let file: String = settings.list().map(|(key, value)| format!("{key}={value}\n")).collect();
    assert_eq!(load(file).unwrap().settings, settings);
}

#[test]
fn a_running_broker_takes_only_dynamic_settings_that_fit() {
    let mut settings = Settings::default();
    assert!(settings.set_dynamic("authenticationEnabled", "false").unwrap_err().problem.contains("cannot change"));
    assert!(settings.set_dynamic("dispatcherRetryBackoffMaxTimeInMs", "1").is_err());
    assert_eq!(settings, Settings::default());
    settings.set_dynamic("maxTenants", "3").unwrap();
    assert_eq!(settings.max_tenants, 3);
}
