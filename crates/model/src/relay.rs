//! The URL of another proxy that flows go through.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::words::words;
use crate::{Authority, Host, ParseError};

const UDP_VARIABLES: [&str; 2] = ["{target_host}", "{target_port}"];
const IP_VARIABLES: [&str; 3] = ["{target}", "{ipproto}", "{?target,ipproto}"];

/// A relay's URL. Its `Display` and `Debug` forms leave the password out.
#[derive(Clone, PartialEq, Eq)]
pub struct RelayUrl {
    pub scheme: Scheme,
    pub user: Option<String>,
    pub password: Option<String>,
    pub authority: Authority,
    /// The URI template for UDP or for IP, if it is not the well-known one.
    pub template: Option<String>,
}

words! {
    Scheme {
        Http = "http",
        Https = "https",
        Socks5 = "socks5",
    }
}

words! {
    HttpVersion {
        One = "1.1",
        Two = "2",
        Three = "3",
    }
}

impl RelayUrl {
    pub fn udp_template(&self) -> Option<&str> {
        self.template.as_deref().filter(|path| is_for_udp(path))
    }

    pub fn ip_template(&self) -> Option<&str> {
        self.template.as_deref().filter(|path| !is_for_udp(path))
    }
}

fn is_for_udp(path: &str) -> bool {
    UDP_VARIABLES.iter().all(|variable| path.contains(variable))
}

impl FromStr for RelayUrl {
    type Err = ParseError;

    /// No error quotes the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let fail = |why: &str| {
            let hint = "write it like https://user@relay.example.com, http://10.0.0.1:3128 or socks5://10.0.0.1:1080";
            ParseError::new(format!("the relay's URL {why}"), hint)
        };
        let (scheme, rest) = text.split_once("://").ok_or_else(|| fail("has no scheme"))?;
        let scheme = match scheme.to_ascii_lowercase().as_str() {
            "socks5h" => Scheme::Socks5,
            other => {
                Scheme::from_word(other).ok_or_else(|| fail("is not http, https or socks5"))?
            }
        };
        let port = match scheme {
            Scheme::Http => 80,
            Scheme::Https => 443,
            Scheme::Socks5 => 1080,
        };
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decode = |text: &str| {
            let text = percent_decode_str(text).decode_utf8().map_err(|_| fail("is not UTF-8"))?;
            Ok((!text.is_empty()).then(|| text.into_owned()))
        };
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let authority =
            host.parse::<Host>().map(|host| Authority { host, port }).or_else(|_| host.parse());
        let variables: &[&str] = if is_for_udp(path) { &UDP_VARIABLES } else { &IP_VARIABLES };
        let rest =
            variables.iter().fold(path.to_owned(), |rest, variable| rest.replace(variable, ""));
        let is_template =
            rest.bytes().all(|byte| byte.is_ascii_graphic() && !b"{}#".contains(&byte))
                && (scheme == Scheme::Https || scheme == Scheme::Http && is_for_udp(path));
        if path.len() > 1 && !is_template {
            return Err(fail(
                "has a path that is no template: UDP's has {target_host} and {target_port}, and IP's, with https, may have {target} and {ipproto}",
            ));
        }
        Ok(Self {
            scheme,
            user: decode(user)?,
            password: decode(password)?,
            authority: authority.map_err(|_| fail("has no valid host and port"))?,
            template: (path.len() > 1).then(|| path.into()),
        })
    }
}

impl fmt::Display for RelayUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ESCAPED: &percent_encoding::AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        write!(f, "{}://", self.scheme)?;
        self.user
            .iter()
            .try_for_each(|user| write!(f, "{}@", utf8_percent_encode(user, ESCAPED)))?;
        write!(f, "{}{}", self.authority, self.template.as_deref().unwrap_or_default())
    }
}

impl fmt::Debug for RelayUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gets_its_port_and_never_shows_its_password() {
        for (text, shown, password) in [
            ("HTTPS://a.test/", "https://a.test:443", None),
            ("socks5h://me%40x:p@ss%2F@[::1]", "socks5://me%40x@[::1]:1080", Some("p@ss/")),
            (
                "http://a:1/u/{target_host}/{target_port}",
                "http://a:1/u/{target_host}/{target_port}",
                None,
            ),
        ] {
            let url: RelayUrl = text.parse().unwrap();
            assert_eq!((url.to_string().as_str(), url.password.as_deref()), (shown, password));
        }
        for text in ["me:s3cr3t@a", "ftp://me:s3cr3t@a", "http://me:s3cr3t", "http://me:s3cr3t@a/x"]
        {
            assert!(!text.parse::<RelayUrl>().unwrap_err().to_string().contains("s3cr3t"));
        }
    }
}
