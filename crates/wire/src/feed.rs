//! Block lists, as public feeds and people write them. `docs/shield.md` has the forms.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

/// What follows on a longer line is not looked at.
const MAX_LINE: usize = 4096;
/// Of a bad line, in its error.
const MAX_QUOTED: usize = 60;

/// What precedes an address in Spamhaus's JSON and in Tor's list, and what their other lines start with.
const LABELS: [&str; 2] = ["{\"cidr\":", "ExitAddress "];
const ASIDES: [&str; 4] = ["{\"type\":", "ExitNode ", "Published ", "LastStatus "];

/// Takes a list in pieces of any size.
#[derive(Default)]
pub struct Feed {
    line: Vec<u8>,
    lines: usize,
    was_return: bool,
    has_content: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {number}: {text:?} {why}")]
pub struct BadLine {
    pub number: usize,
    text: String,
    why: &'static str,
}

enum Entry {
    Prefix(IpNet),
    Range(IpAddr, IpAddr),
    FirstOfSeveral(IpAddr),
}

const NO_ADDRESS: &str = "is not an address, a prefix or a range";
const SEVERAL: &str = "has several addresses, of which only the first counts; a range needs a dash";

impl Feed {
    pub fn push(&mut self, bytes: &[u8], take: &mut impl FnMut(Result<IpNet, BadLine>)) {
        // Without its zeros, what matters of UTF-16 reads as ASCII.
        for &byte in bytes.iter().filter(|&&byte| byte != 0) {
            match (byte, std::mem::replace(&mut self.was_return, byte == b'\r')) {
                (b'\n', true) => {}
                (b'\n' | b'\r', _) => self.end_line(take),
                _ if self.line.len() < MAX_LINE => self.line.push(byte),
                _ => {}
            }
        }
    }

    pub fn finish(mut self, take: &mut impl FnMut(Result<IpNet, BadLine>)) {
        self.end_line(take);
    }

    fn end_line(&mut self, take: &mut impl FnMut(Result<IpNet, BadLine>)) {
        self.lines += 1;
        let marks = [&b"\xff\xfe"[..], b"\xfe\xff"];
        let line = String::from_utf8_lossy(
            marks.iter().find_map(|mark| self.line.strip_prefix(*mark)).unwrap_or(&self.line),
        );
        let whole = line.split('#').next().unwrap_or_default().trim_matches(is_padding);
        let whole = LABELS.iter().find_map(|label| whole.strip_prefix(label)).unwrap_or(whole);
        let line = whole.split(';').next().unwrap_or_default();
        if !line.is_empty() && !ASIDES.iter().any(|aside| line.starts_with(aside)) {
            let may_be_header =
                !std::mem::replace(&mut self.has_content, true) && !whole.contains(['.', ':', '<']);
            let bad = |why| {
                Err(BadLine {
                    number: self.lines,
                    text: line.trim_end().chars().take(MAX_QUOTED).collect(),
                    why,
                })
            };
            // Where a spreadsheet has put semicolons between its columns, they start no comment.
            match entry(line).or_else(|why| if why == NO_ADDRESS { entry(whole) } else { Err(why) })
            {
                Ok(Entry::Prefix(prefix)) => take(Ok(prefix)),
                Ok(Entry::FirstOfSeveral(ip)) => {
                    [Ok(ip.into()), bad(SEVERAL)].into_iter().for_each(take)
                }
                Ok(Entry::Range(IpAddr::V4(first), IpAddr::V4(last))) => {
                    Ipv4Subnets::new(first, last, 0).for_each(|it| take(Ok(it.into())))
                }
                Ok(Entry::Range(IpAddr::V6(first), IpAddr::V6(last))) => {
                    Ipv6Subnets::new(first, last, 0).for_each(|it| take(Ok(it.into())))
                }
                Ok(Entry::Range(..)) => take(bad("mixes IPv4 and IPv6")),
                Err(_) if may_be_header => {}
                Err(why) => take(bad(why)),
            }
        }
        self.line.clear();
    }
}

/// The first column that has addresses. One that only looks like it does is an error, and not a
/// reason to block what the next one names.
fn entry(line: &str) -> Result<Entry, &'static str> {
    let mut columns =
        line.split([',', ';', '\t', '|']).map(|column| column.trim_matches(is_padding));
    while let Some(column) = columns.next() {
        let (host, rest) =
            column.split_at(column.find([' ', '/', '-', '–', '\u{a0}']).unwrap_or(column.len()));
        let Some(first) = address(host) else {
            let is_dotted =
                host.starts_with(|c: char| c.is_ascii_digit()) && host.matches('.').count() >= 3;
            if is_dotted { return Err("is not an address") } else { continue }
        };
        let rest = rest.trim_start();
        if let Some(length) = rest.strip_prefix('/').or(rest.starts_with("255.").then_some(rest)) {
            return prefix(first, word(length)).map(Entry::Prefix);
        }
        if let Some(last) = rest.strip_prefix(['-', '–']).or(rest.strip_prefix("to ")).map(word) {
            match address(last) {
                Some(last) if last < first && last.is_ipv4() == first.is_ipv4() => {
                    return Err("ends before it starts");
                }
                Some(last)
                    if first.is_unspecified()
                        && last == IpNet::new_assert(first, 0).broadcast() =>
                {
                    return Err("covers every address");
                }
                Some(last) => return Ok(Entry::Range(first, last)),
                // A dash and words are a remark.
                None if last.starts_with(char::is_alphabetic) && !last.contains(':') => {}
                None => return Err("is a range with no valid end"),
            }
        }
        // Two addresses may as well be a source and its victim, unless they bound whole /24s.
        return Ok(
            match (
                first,
                rest.split_whitespace().next().or_else(|| columns.next()).and_then(address),
            ) {
                (IpAddr::V4(from), Some(last @ IpAddr::V4(to)))
                    if from < to
                        && (from.octets()[3], to.octets()[3]) == (0, 255)
                        && !from.is_unspecified() =>
                {
                    Entry::Range(first, last)
                }
                (_, Some(_)) => Entry::FirstOfSeveral(first),
                (_, None) => Entry::Prefix(first.into()),
            },
        );
    }
    Err(NO_ADDRESS)
}

fn prefix(ip: IpAddr, length: &str) -> Result<IpNet, &'static str> {
    let length =
        length.parse().ok().or_else(|| ipnet::ipv4_mask_to_prefix(length.parse().ok()?).ok());
    // That of a mapped address counts from the start of IPv6.
    let length =
        length.map(|length| if ip.is_ipv4() && length >= 96 { length - 96 } else { length });
    let prefix = length
        .and_then(|length| IpNet::new(ip, length).ok())
        .ok_or("has no valid prefix length")?;
    // A feed that was cut inside "/24" would otherwise block a quarter of the Internet.
    let is_wide = prefix.prefix_len() < if ip.is_ipv4() { 16 } else { 32 };
    match prefix.trunc() {
        _ if prefix.prefix_len() < 3 => Err("is wider than a /3"),
        network if network != prefix && is_wide => Err("has bits set far past its prefix length"),
        network => Ok(network),
    }
}

/// With or without a port. Feeds pad with zeros, which are not octal there.
fn address(text: &str) -> Option<IpAddr> {
    let v4 = || {
        let host = text
            .split_once(':')
            .map_or(Some(text), |(host, port)| port.parse::<u16>().ok().map(|_| host))?;
        let (mut parts, mut octets) = (host.split('.'), [0; 4]);
        for octet in &mut octets {
            *octet = parts
                .next()
                .filter(|part| part.len() <= 3 && !part.starts_with('+'))?
                .parse()
                .ok()?;
        }
        parts.next().is_none().then_some(Ipv4Addr::from(octets).into())
    };
    let v6 = || {
        let bare = text.trim_matches(['[', ']']).parse::<Ipv6Addr>();
        bare.or_else(|_| text.parse::<SocketAddrV6>().map(|it| *it.ip()))
            .ok()
            .map(|ip| ip.to_canonical())
    };
    v4().or_else(v6)
}

fn word(text: &str) -> &str {
    text.split_whitespace().next().unwrap_or_default()
}

fn is_padding(c: char) -> bool {
    c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}' | '\u{200b}' | '\u{1a}')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &[u8], piece: usize) -> String {
        let (mut feed, mut all) = (Feed::default(), Vec::new());
        let mut take = |item: Result<IpNet, BadLine>| {
            all.push(item.map_or_else(|bad| format!("!{}", bad.number), |it| it.to_string()))
        };
        text.chunks(piece).for_each(|bytes| feed.push(bytes, &mut take));
        feed.finish(&mut take);
        all.join(" ")
    }

    #[test]
    fn each_form_of_line_gives_its_prefixes() {
        for (line, expected) in [
            ("192.0.2.1", "192.0.2.1/32"),
            ("  192.0.2.0/24 ; SBL1", "192.0.2.0/24"),
            ("192.0.2.9/24# sloppy", "192.0.2.0/24"),
            ("192.0.2.0/255.255.255.128", "192.0.2.0/25"),
            ("192.000.002.010\t7", "192.0.2.10/32"),
            ("192.0.2.1:8080", "192.0.2.1/32"),
            ("192.0.2.1 - scanner", "192.0.2.1/32"),
            ("192.0.2.1-192.0.2.3", "192.0.2.1/32 192.0.2.2/31"),
            ("192.0.2.0 – 192.0.2.3 , 000 , name", "192.0.2.0/30"),
            ("192.0.2.0\t192.0.3.255\t23", "192.0.2.0/23"),
            ("192.0.2.1,198.51.100.1", "192.0.2.1/32 !1"),
            ("192.0.2.0 255.255.255.0", "192.0.2.0/24"),
            ("192.0.2.0 / 24", "192.0.2.0/24"),
            ("192.0.2.0 to 192.0.2.7", "192.0.2.0/29"),
            ("bot;192.0.2.1;7", "192.0.2.1/32"),
            ("; 192.0.2.1", ""),
            ("{\"cidr\":\"192.0.2.0/24\",\"sblid\":\"SBL1\"}", "192.0.2.0/24"),
            ("ExitNode 00AB\nExitAddress 192.0.2.1 2026-01-31 09:30:00", "192.0.2.1/32"),
            ("\"2026-01-31 09:30:00\",\"192.0.2.1\",\"443\"", "192.0.2.1/32"),
            ("2001:DB8::/32", "2001:db8::/32"),
            ("[2001:db8::1]:443", "2001:db8::1/128"),
            ("2001:db8::-2001:db8::ff", "2001:db8::/120"),
            ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
        ] {
            assert_eq!(read(line.as_bytes(), 100), expected, "{line}");
        }
    }

    #[test]
    fn doubtful_lines_are_reported_and_block_nothing() {
        for line in [
            "192.0.2",
            "192.0.2.256,192.0.2.1",
            "192.0.2.0/33",
            "192.0.2.0/12",
            "192.0.0.0/2",
            "0.0.0.0/0",
            "::/0",
            "0.0.0.0-255.255.255.255",
            "192.0.2.9-192.0.2.1",
            "192.0.2.1-",
            "192.0.2.1-9",
            "192.0.2.1-::1",
            "too many requests from 192.0.2.1",
            "<html>",
        ] {
            assert_eq!(read(format!("#\n\n{line}").as_bytes(), 100), "!3", "{line}");
        }
    }

    #[test]
    fn encodings_line_ends_and_pieces_make_no_difference() {
        for end in ["\n", "\r\n", "\r"] {
            let text = ["\u{feff}ip,remark", "192.0.2.1,café", "", "what", "2001:db8::1"].join(end);
            let [little, big] = [u16::to_le_bytes, u16::to_be_bytes]
                .map(|bytes| text.encode_utf16().flat_map(bytes).collect());
            for bytes in [text.into_bytes(), little, big] {
                (1..9).for_each(|piece| {
                    assert_eq!(read(&bytes, piece), "192.0.2.1/32 !4 2001:db8::1/128")
                });
            }
        }
    }
}
