//! Secrets in the configuration, which are never printed. A secret is read only when it is needed,
//! so a join token's file or variable can be removed once the node has joined.

use std::fmt;
use std::path::PathBuf;

use crate::ConfigError;

/// The prefixes of the password hashes of crypt(5), htpasswd, PHC, LDAP, Django and PostgreSQL.
#[rustfmt::skip]
const HASH_PREFIXES: [&str; 24] = [
    "$2a$", "$2b$", "$2x$", "$2y$", "$argon2", "$1$", "$2$", "$5$", "$6$", "$7$", "$y$", "$gy$",
    "$P$", "$apr1$", "$scrypt$", "$pbkdf2", "pbkdf2_sha", "{SHA}", "{SHA256}", "{SHA512}", "{SSHA",
    "{MD5}", "{CRYPT}", "SCRAM-SHA-256$",
];
/// Shorter text counts as a hash only if it starts with a prefix of more than three bytes.
const MIN_HASH: usize = 24;

#[derive(Clone)]
pub enum Secret {
    Inline(String),
    File(PathBuf),
    Env(String),
}

impl Secret {
    /// Reads the secret and passes it to `parse`. `key` names the secret in errors. A password hash
    /// is refused, since it would be used as the password itself.
    pub fn reveal<T, E: fmt::Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        self.read(key, |text| match has_password_hash(text) {
            true => Err("it is a password hash, and the secret itself is needed here; only the \
                         `users` of a proxy or of a site's `auth` take a hash"
                .into()),
            false => parse(text).map_err(|error| error.to_string()),
        })
    }

    /// Reads the secret of `user`, and passes it to `hashed` if it is a password hash, or else to
    /// `plain`. A hash stands alone, or on the user's line of an htpasswd file.
    pub fn reveal_for_user<T, E: fmt::Display>(
        &self,
        user: &str,
        plain: impl FnOnce(&str) -> T,
        hashed: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        self.read(&format!("the `secret` of user {user}"), |text| match has_password_hash(text) {
            true => hashed(hash_of(user, text)?).map_err(|error| error.to_string()),
            false => Ok(plain(text)),
        })
    }

    fn read<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, ConfigError> {
        let (source, text) = match self {
            Self::Inline(text) => ("the file itself".into(), Ok(text.clone())),
            Self::File(path) => (format!("the file {}", path.display()), crate::read_text(path)),
            Self::Env(name) => (
                format!("the variable {name}"),
                std::env::var(name).map_err(|_| {
                    "it is not set; a running node has only the variables that it was started with"
                        .into()
                }),
            ),
        };
        let value = text.and_then(|text| match text.trim_start_matches('\u{feff}').trim() {
            "" => Err("it is empty".into()),
            text => parse(text),
        });
        value.map_err(|why| ConfigError::new(format!("{key} comes from {source}, but {why}")))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Whether `text` has a password hash of any common kind, even a damaged one or one among other text.
fn has_password_hash(text: &str) -> bool {
    let is_hash_char = |c: char| c.is_ascii_alphanumeric() || "$./+=,_-{}".contains(c);
    text.split(|c| !is_hash_char(c)).any(|word| {
        let has_prefix = |prefix: &&str| match word.len() {
            MIN_HASH.. => word.contains(prefix),
            _ => prefix.len() > 3 && text.starts_with(prefix),
        };
        let is_postgres_md5 = word.strip_prefix("md5").is_some_and(|digest| {
            digest.len() == 32 && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
        });
        // Caddy's JSON has bcrypt hashes in base64.
        let is_encoded_bcrypt = word.len() == 80
            && ["JDJhJD", "JDJiJD", "JDJ5JD"].iter().any(|start| word.starts_with(start));
        HASH_PREFIXES.iter().any(has_prefix) || is_postgres_md5 || is_encoded_bcrypt
    })
}

/// The hash that `text` has for `user`. Each line is `HASH`, `NAME:HASH` or `NAME:HASH:COMMENT`.
/// `htpasswd -nB ""` leaves the name empty.
fn hash_of<'a>(user: &str, text: &'a str) -> Result<&'a str, &'static str> {
    let lines = text.split(['\n', '\r']).map(str::trim);
    let mut hashes = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(
        |line| match line.split_once(':') {
            None => Some(line),
            Some((name, rest)) if ["", user].contains(&name.trim()) => rest.split(':').next(),
            Some(_) => None,
        },
    );
    match (hashes.next(), hashes.next()) {
        (Some(hash), None) => Ok(hash.trim()),
        (None, _) => Err("it has a password hash, and no line NAME:HASH with this user's name"),
        _ => Err("it has a password hash, and several lines that could be this user's; keep one"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BCRYPT: &str = "$2y$05$abcdefghijklmnopqrstuuWG29KuyeAicPCJODk1zjyGvyQUU2awu";

    /// The hash that the user `ana` gets from `text`, or `None` for a plain password.
    fn hash(text: &str) -> Result<Option<String>, ConfigError> {
        let hashed = |hash: &str| hash.parse().map(Some);
        Secret::Inline(text.into()).reveal_for_user("ana", |_| None, hashed)
    }

    #[test]
    fn a_hash_of_any_kind_never_passes_for_a_plain_secret() {
        for text in [
            BCRYPT,
            &BCRYPT[..12],
            &BCRYPT.replace('$', "$$"),
            &format!("\"{BCRYPT}\""),
            &format!("bob:{BCRYPT}"),
            &format!("{{BCRYPT}}{BCRYPT}"),
            "$argon2id$v=19$m=65536,t=3,p=4$c2FsdHNhbHQ$aGFzaGhhc2hoYXNo",
            "$apr1$saltsalt$0123456789abcdefghijkl",
            "$6$salt$0123456789abcdefghijklmnopqrstuvwxyz",
            "{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=",
            "SCRAM-SHA-256$4096:c2FsdA==$c3RvcmVk:c2VydmVy",
            "md50123456789abcdef0123456789abcdef",
        ] {
            let error = Secret::Inline(text.into()).reveal("it", str::parse::<String>).unwrap_err();
            assert!(error.to_string().contains("password hash"), "{text}");
            assert!(!error.to_string().contains(text));
            assert!(!matches!(hash(text), Ok(None)), "{text}");
        }
    }

    #[test]
    fn a_password_with_dollars_and_colons_stays_plain() {
        for text in
            ["$1$2$3", "pa$$word", "ana:s3cret", "a$2a$b", "md5sum", "$uper-long-and-plain-$ecret"]
        {
            assert_eq!(hash(text).unwrap(), None, "{text}");
        }
    }

    #[test]
    fn a_user_gets_its_own_line_of_an_htpasswd_file() {
        for text in [
            format!("{BCRYPT}\n"),
            format!(":{BCRYPT}\n\n"),
            format!("# staff\r\nbob:$apr1$x$y\r\nana:{BCRYPT}:Ana from sales\r\nanabel:x\r\n"),
        ] {
            assert_eq!(hash(&text).unwrap().as_deref(), Some(BCRYPT));
        }
        assert!(hash(&format!("bob:{BCRYPT}")).is_err());
        assert!(hash(&format!("#ana:{BCRYPT}")).is_err());
        assert!(hash(&format!("ana:{BCRYPT}\nana:{BCRYPT}")).is_err());
    }
}
