//! How CONNECT-UDP names its target (RFC 9298 §2).

use farspan_model::{Authority, Host};
use percent_encoding::percent_decode_str;

pub const CONNECT_UDP: &str = "connect-udp";
pub const TEMPLATE: &str = "/.well-known/masque/udp/{target_host}/{target_port}/";

/// Marks a CONNECT request as an extended one: the `:protocol`, or in HTTP/1.1 the `Upgrade`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extended(pub Box<str>);

pub fn path(template: &str, target: &Authority) -> String {
    let host = match &target.host {
        Host::Ip(ip) => ip.to_string().replace(':', "%3A"),
        Host::Name(name) => name.to_string(),
    };
    template.replace("{target_host}", &host).replace("{target_port}", &target.port.to_string())
}

/// The target in a path that follows [`TEMPLATE`].
pub fn target(path: &str) -> Option<Authority> {
    let rest = path.strip_prefix("/.well-known/masque/udp/")?;
    let (host, port) = rest.strip_suffix('/').unwrap_or(rest).split_once('/')?;
    let port = port.parse().ok().filter(|&number| number > 0 && !port.starts_with('+'))?;
    Some(Authority { host: percent_decode_str(host).decode_utf8().ok()?.parse().ok()?, port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_survives_its_path() {
        let v6 = "[2001:db8::42]:443".parse().unwrap();
        assert_eq!(path(TEMPLATE, &v6), "/.well-known/masque/udp/2001%3Adb8%3A%3A42/443/");
        for authority in [v6, "a.test:1".parse().unwrap()] {
            assert_eq!(target(&path(TEMPLATE, &authority)), Some(authority));
        }
        for rest in ["a/0/", "/1/", "a/", "a/1/b/", "fe80%3A%3A1%25lo/1/", "a%0D/1/"] {
            assert_eq!(target(&format!("/.well-known/masque/udp/{rest}")), None, "{rest}");
        }
    }
}
