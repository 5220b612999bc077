//! How CONNECT-UDP names its target (RFC 9298 §2), and CONNECT-IP its scope (RFC 9484 §4.6).

use farspan_model::{Authority, Host, TunnelScope};
use percent_encoding::percent_decode_str;

use super::parse_decimal;

/// Hop-by-Hop Options, Routing, Fragment and Destination Options. A scope cannot name them.
pub const IPV6_EXTENSION_HEADERS: [u8; 4] = [0, 43, 44, 60];

pub const UDP_TEMPLATE: &str = "/.well-known/masque/udp/{target_host}/{target_port}/";
pub const IP_TEMPLATE: &str = "/.well-known/masque/ip/{target}/{ipproto}/";
/// farspan's own header, by which a client claims the addresses of its earlier tunnel.
pub const DEVICE_HEADER: &str = "farspan-device";

/// Whether a tunnel's datagrams are UDP payloads or IP packets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MasqueKind {
    Udp,
    Ip,
}

/// The request extension of an extended CONNECT. It holds `:protocol`, or in HTTP/1.1 `Upgrade`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExtendedConnect(pub Box<str>);

impl MasqueKind {
    pub const ALL: [Self; 2] = [Self::Udp, Self::Ip];

    pub fn of<T>(request: &http::Request<T>) -> Option<Self> {
        let ExtendedConnect(token) = request.extensions().get()?;
        Self::ALL.into_iter().find(|kind| token.eq_ignore_ascii_case(kind.token()))
    }

    pub const fn token(self) -> &'static str {
        match self {
            Self::Udp => "connect-udp",
            Self::Ip => "connect-ip",
        }
    }
}

impl From<MasqueKind> for ExtendedConnect {
    fn from(kind: MasqueKind) -> Self {
        Self(kind.token().into())
    }
}

pub fn udp_path(template: &str, target: &Authority) -> String {
    let host = match &target.host {
        Host::Ip(ip) => ip.to_string().replace(':', "%3A"),
        Host::Name(name) => name.to_string(),
    };
    template.replace("{target_host}", &host).replace("{target_port}", &target.port.to_string())
}

/// Returns the target of a path that matches [`UDP_TEMPLATE`].
pub fn parse_udp_path(path: &str) -> Option<Authority> {
    let rest = path.strip_prefix("/.well-known/masque/udp/")?;
    let (host, port) = rest.strip_suffix('/').unwrap_or(rest).split_once('/')?;
    let port = parse_decimal(port).filter(|&port| port > 0)?;
    Some(Authority { host: percent_decode_str(host).decode_utf8().ok()?.parse().ok()?, port })
}

/// Fills in a template that has its variables in the path or, as `{?target,ipproto}`, in the query.
pub fn ip_path(template: &str, scope: &TunnelScope) -> String {
    let target = scope.target.to_string().replace(':', "%3A").replace('/', "%2F");
    let protocol = if scope.protocol == 0 { "*".into() } else { scope.protocol.to_string() };
    let template = template.replace("{?target,ipproto}", "?target={target}&ipproto={ipproto}");
    template.replace("{target}", &target).replace("{ipproto}", &protocol)
}

/// Returns the scope of a path that matches [`IP_TEMPLATE`].
pub fn parse_ip_path(path: &str) -> Option<TunnelScope> {
    let rest = path.strip_prefix("/.well-known/masque/ip/")?;
    let (target, protocol) = rest.strip_suffix('/').unwrap_or(rest).split_once('/')?;
    let target = percent_decode_str(target).decode_utf8_lossy().parse().ok()?;
    let protocol = match &*percent_decode_str(protocol).decode_utf8_lossy() {
        "*" => 0,
        text => parse_decimal(text).filter(|number| !IPV6_EXTENSION_HEADERS.contains(number))?,
    };
    Some(TunnelScope { target, protocol })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_survives_its_path() {
        let parse = |rest| parse_ip_path(&format!("/.well-known/masque/ip/{rest}"));
        for (rest, shown) in [
            ("%2A/%2a/", "*"),
            ("*/*", "*"),
            ("fd00%3A%3A%2F8/17/", "fd00::/8 protocol 17"),
            ("10.0.0.1/*/", "10.0.0.1/32"),
            ("A.test/6/", "a.test protocol 6"),
        ] {
            let scope = parse(rest).unwrap();
            assert_eq!(scope.to_string(), shown);
            assert_eq!(parse_ip_path(&ip_path(IP_TEMPLATE, &scope)), Some(scope));
        }
        for rest in [
            "*/",
            "/*/",
            "*/256/",
            "*/0/",
            "*/44/",
            "*/+6/",
            "10.0.0.1%2F8/*/",
            "10.0.0.0%2F33/*/",
            "10.0.0.0/8/*/",
        ] {
            assert_eq!(parse(rest), None, "{rest}");
        }
        assert_eq!(
            ip_path("/vpn{?target,ipproto}", &TunnelScope::default()),
            "/vpn?target=*&ipproto=*"
        );
    }

    #[test]
    fn a_target_survives_its_path() {
        let v6 = "[2001:db8::42]:443".parse().unwrap();
        assert_eq!(udp_path(UDP_TEMPLATE, &v6), "/.well-known/masque/udp/2001%3Adb8%3A%3A42/443/");
        for authority in [v6, "a.test:1".parse().unwrap()] {
            assert_eq!(parse_udp_path(&udp_path(UDP_TEMPLATE, &authority)), Some(authority));
        }
        for rest in ["a/0/", "/1/", "a/", "a/1/b/", "fe80%3A%3A1%25lo/1/", "a%0D/1/"] {
            assert_eq!(parse_udp_path(&format!("/.well-known/masque/udp/{rest}")), None, "{rest}");
        }
    }
}
