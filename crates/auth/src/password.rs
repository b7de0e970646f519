//! Users and password hashes in the htpasswd format.

use std::collections::BTreeMap;
use std::sync::Arc;

use md5::{Digest, Md5};
use ring::hmac;
use settings::{Error, Settings};
use tokio::sync::Semaphore;

use crate::keys;

/// The time that a hash takes grows with the password.
const PASSWORD_BYTES_MAX: usize = 256;
/// Hashes are slow by design, so a flood of guesses gets only this many threads.
const HASHES_AT_ONCE: usize = 2;
const ALPHABET: &[u8; 64] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const APR1: &str = "$apr1$";

pub(crate) struct Passwords {
    hashes: BTreeMap<String, String>,
    hash_permits: Arc<Semaphore>,
}

impl Passwords {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        let fail = |problem: String| Error::of("basicAuthConf", problem);
        let source = settings.basic_auth_conf.as_ref().ok_or_else(|| fail("passwords need it".into()))?;
        let bytes = keys::read(source.expose()).map_err(|error| fail(error.to_string()))?;
        let text = String::from_utf8_lossy(&bytes);
        let mut hashes = BTreeMap::new();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate() {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let mut fields = line.split(':').map(str::trim);
            match (fields.next(), fields.next()) {
                (Some(user), Some(hash)) if !user.is_empty() && is_hash(hash) => {
                    hashes.insert(user.into(), hash.into())
                }
                _ => {
                    let kinds = "bcrypt (htpasswd -B) or Apache's MD5 (htpasswd -m)";
                    return Err(fail(format!("line {} is not user:hash, with a hash in {kinds}", index + 1)));
                }
            };
        }
        if hashes.is_empty() {
            return Err(fail("it lists no users".into()));
        }
        Ok(Self { hashes, hash_permits: Arc::new(Semaphore::new(HASHES_AT_ONCE)) })
    }

    pub(crate) async fn verify(&self, user: &str, password: &str) -> bool {
        if password.len() > PASSWORD_BYTES_MAX || password.contains('\0') {
            return false;
        }
        // An unknown user costs a hash too, so that the time does not tell who exists.
        let known = self.hashes.get(user);
        let Some(hash) = known.or(self.hashes.values().next()).cloned() else { return false };
        let Ok(permit) = self.hash_permits.clone().acquire_owned().await else { return false };
        let password = password.to_owned();
        let is_right = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            matches_hash(&password, &hash)
        });
        is_right.await.unwrap_or(false) && known.is_some()
    }
}

fn is_hash(hash: &str) -> bool {
    let is_coded = |text: &str, length| text.len() == length && text.bytes().all(|byte| ALPHABET.contains(&byte));
    hash.is_ascii()
        && match hash.split('$').collect::<Vec<_>>()[..] {
            ["", "apr1", salt, digest] => salt.len() <= 8 && is_coded(digest, 22),
            ["", "2a" | "2b" | "2y", cost, rest] => {
                cost.parse().is_ok_and(|cost: u8| (4..=17).contains(&cost)) && is_coded(rest, 53)
            }
            _ => false,
        }
}

fn matches_hash(password: &str, hash: &str) -> bool {
    let Some((salt, digest)) = hash.strip_prefix(APR1).and_then(|rest| rest.split_once('$')) else {
        return bcrypt::verify(password, hash).unwrap_or(false);
    };
    // Comparing two MACs takes the same time wherever the digests differ.
    let key = hmac::Key::new(hmac::HMAC_SHA256, salt.as_bytes());
    hmac::verify(&key, digest.as_bytes(), hmac::sign(&key, &apr1(password.as_bytes(), salt.as_bytes())).as_ref())
        .is_ok()
}

/// Apache's variant of MD5-crypt, which is `htpasswd`'s default and what Pulsar's manual recommends.
fn apr1(password: &[u8], salt: &[u8]) -> Vec<u8> {
    let md5 = |parts: &[&[u8]]| -> [u8; 16] { Md5::digest(parts.concat()).into() };
    let filler: Vec<u8> = md5(&[password, salt, password]).into_iter().cycle().take(password.len()).collect();
    let length_bits = (0..usize::BITS - password.len().leading_zeros()).map(|bit| password.len() >> bit & 1);
    let tail: Vec<u8> = length_bits.map(|bit| if bit == 1 { 0 } else { password[0] }).collect();
    let mut digest = md5(&[password, APR1.as_bytes(), salt, &filler, &tail]);
    for round in 0..1000 {
        let (first, last) = if round % 2 == 1 { (password, &digest[..]) } else { (&digest[..], password) };
        let unless_divisible = |divisor, part| if round % divisor == 0 { &[][..] } else { part };
        digest = md5(&[first, unless_divisible(3, salt), unless_divisible(7, password), last]);
    }
    let groups: [&[usize]; 6] = [&[0, 6, 12], &[1, 7, 13], &[2, 8, 14], &[3, 9, 15], &[4, 10, 5], &[11]];
    let coded = groups.into_iter().flat_map(|group| {
        let bits = group.iter().fold(0, |bits, &index| bits << 8 | usize::from(digest[index]));
        (0..=group.len()).map(move |place| ALPHABET[bits >> (6 * place) & 63])
    });
    coded.collect()
}
