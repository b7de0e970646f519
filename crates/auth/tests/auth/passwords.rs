use auth::{Authenticator, Peer, keys};

use crate::authenticator;

const LONG: &str = "a long password of more than sixteen bytes: é";

fn with_file(text: &str) -> Result<Authenticator, settings::Error> {
    authenticator("basic", &[("basicAuthConf", &keys::data_url(text.as_bytes()))])
}

#[tokio::test]
async fn each_user_gets_in_with_their_own_password_only() {
    let bcrypt = bcrypt::hash_with_salt("other", 4, [1; 16]).unwrap().format_for_version(bcrypt::Version::TwoY);
    let lines = [
        "\u{feff}# Made with `openssl passwd -apr1`.",
        "ann:$apr1$Zx8./q1$I53gebDB9Skj1xs9m73wb.",
        "",
        "bob:$apr1$Zx8./q1$a0DaCZ/ZxeQolZiL461Y1/",
        "eve:$apr1$Zx8./q1$qQ52YagCeKfZTHQyNdHGN1",
        &format!("cy:{bcrypt}"),
    ];
    let authenticator = with_file(&lines.join("\r\n")).unwrap();
    let peer = Peer::default();
    let users = [("ann", "secret"), ("bob", LONG), ("eve", ""), ("cy", "other"), ("nobody", "secret")];
    for (user, own) in users {
        for (_, password) in users {
            let outcome = authenticator.connect(Some("basic"), format!("{user}:{password}").as_bytes(), &peer).await;
            let expected = (password == own && user != "nobody").then_some(user);
            assert_eq!(outcome.as_ref().ok().map(|identity| &*identity.role), expected, "{user}:{password}");
        }
    }
    assert_eq!(&*authenticator.http(Some(b"Basic YW5uOnNlY3JldA=="), &peer).await.unwrap().role, "ann");
}

#[test]
fn a_line_that_could_never_match_stops_the_start_and_is_not_shown() {
    for line in ["ann:hunter2", "hunter2", "ann:{SHA}hunter2=", "ann:$apr1$salt$hunter2", "ann:$2y$99$hunter2"] {
        let error = with_file(&format!("\n{line}")).err().unwrap().to_string();
        assert!(error.starts_with("basicAuthConf: line 2 ") && !error.contains("hunter2"), "{error}");
    }
    assert!(with_file("# nobody").is_err());
}
