//! Parses block lists as public feeds and people write them. `docs/shield.md` lists the formats.
//!
//! An address outside a comment is never ignored silently. It is blocked, or its line is reported.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

/// A whole list may be on one line. A longer line is reported, and none of it is used.
const MAX_LINE: usize = 16 << 20;
/// An error quotes at most this many characters of a line.
const MAX_QUOTED: usize = 60;

/// These precede an address in Spamhaus's JSON and in Tor's exit list.
const ENTRY_PREFIXES: [&str; 2] = ["{\"cidr\":", "ExitAddress "];
/// Comments and the other lines of those two formats start with these.
const IGNORED_PREFIXES: [&str; 5] = [";", "{\"type\":", "ExitNode ", "Published ", "LastStatus "];
const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
const DASHES: [char; 2] = ['-', '–'];

/// A streaming parser, which takes a list in pieces of any size.
#[derive(Default)]
pub struct FeedParser {
    line: Vec<u8>,
    lines: usize,
    after_cr: bool,
    has_content: bool,
    has_entry: bool,
    /// A row before the first entry had several columns, as a table's header does.
    is_table: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {number}: {text:?} {error}")]
pub struct BadLine {
    pub number: usize,
    text: String,
    error: LineError,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
enum LineError {
    #[error("is not an address, a prefix or a range")]
    NoAddress,
    #[error("is not an address")]
    BadAddress,
    #[error("has no valid prefix length")]
    BadLength,
    #[error("is wider than a /3")]
    TooWide,
    #[error("has bits set far past its prefix length")]
    HostBits,
    #[error("ends before it starts")]
    Backwards,
    #[error("covers every address")]
    Everything,
    #[error("is a range with no valid end")]
    NoEnd,
    #[error("mixes IPv4 and IPv6")]
    MixedFamilies,
    #[error("is not blocked, since it stands among other text; put it on a line of its own")]
    LeftOut,
    #[error("is longer than 16 MiB")]
    TooLong,
}

#[derive(Clone, Copy)]
enum Entry {
    Address(IpAddr),
    Prefix(IpNet),
    Range(IpAddr, IpAddr),
}

/// Text that starts like an address, and the rest of its line.
#[derive(Clone, Copy)]
struct FeedItem<'a> {
    entry: Result<Entry, LineError>,
    text: &'a str,
    rest: &'a str,
}

impl FeedParser {
    pub fn push(&mut self, bytes: &[u8], take: &mut impl FnMut(Result<IpNet, BadLine>)) {
        // Dropping zero bytes turns the ASCII characters of UTF-16 into plain ASCII.
        for &byte in bytes.iter().filter(|&&byte| byte != 0) {
            match (byte, std::mem::replace(&mut self.after_cr, byte == b'\r')) {
                (b'\n', true) => {}
                (b'\n' | b'\r', _) => self.end_line(take),
                _ if self.line.len() <= MAX_LINE => self.line.push(byte),
                _ => {}
            }
        }
    }

    pub fn finish(mut self, take: &mut impl FnMut(Result<IpNet, BadLine>)) {
        self.end_line(take);
    }

    fn end_line(&mut self, take: &mut impl FnMut(Result<IpNet, BadLine>)) {
        self.lines += 1;
        let byte_order_marks = [&b"\xff\xfe"[..], b"\xfe\xff"];
        let line = String::from_utf8_lossy(
            byte_order_marks
                .iter()
                .find_map(|mark| self.line.strip_prefix(*mark))
                .unwrap_or(&self.line),
        );
        let line = line.split('#').next().unwrap_or_default().trim_matches(is_padding);
        let line = ENTRY_PREFIXES.iter().find_map(|label| line.strip_prefix(label)).unwrap_or(line);
        let number = self.lines;
        let mut emit = |text: &str, entry: Result<Entry, LineError>| {
            if let Err(error) = entry.and_then(|entry| entry.expand(&mut |prefix| take(Ok(prefix))))
            {
                take(Err(BadLine { number, text: text.chars().take(MAX_QUOTED).collect(), error }));
            }
        };
        if self.line.len() > MAX_LINE {
            emit(line, Err(LineError::TooLong));
        } else if !line.chars().all(is_delimiter)
            && !IGNORED_PREFIXES.iter().any(|prefix| line.starts_with(prefix))
        {
            let is_first = !std::mem::replace(&mut self.has_content, true);
            match first_item(line) {
                Some((before, first)) => {
                    self.has_entry = true;
                    read_line(before, first, self.is_table, &mut emit);
                }
                None if is_first && !line.contains(['.', ':', '<']) => {}
                None => emit(line, Err(LineError::NoAddress)),
            }
            self.is_table |= !self.has_entry && line.contains(SEPARATORS);
        }
        self.line.clear();
    }
}

/// Returns the text before the first column that starts with an address, and that column's item.
fn first_item(line: &str) -> Option<(&str, FeedItem<'_>)> {
    let later_columns = line.match_indices(SEPARATORS).map(|(at, _)| at + 1);
    let mut columns = [0].into_iter().chain(later_columns).map(|at| line.split_at(at));
    let (before, column, first) = columns.find_map(|(before, column)| {
        let column = column.trim_start_matches(is_column_padding);
        Some((before, column, parse_item(column)?))
    })?;
    let is_array = line[..line.len() - column.len()].contains('[') && !first.text.contains(']');
    Some((before, dashless_range(column, &first).filter(|_| !is_array).unwrap_or(first)))
}

/// Returns the range from `first` to the next address, as in a table with a column for each end.
/// If a third address follows, the line is a list, and has no range.
fn dashless_range<'a>(column: &'a str, first: &FeedItem<'a>) -> Option<FeedItem<'a>> {
    let second = items(first.rest).next().filter(|second| items(second.rest).next().is_none())?;
    match (first.entry, second.entry) {
        (Ok(Entry::Address(from)), Ok(Entry::Address(to))) if is_implicit_range(from, to) => {
            let text = &column[..column.len() - second.rest.len()];
            Some(FeedItem { entry: Ok(Entry::Range(from, to)), text, rest: second.rest })
        }
        _ => None,
    }
}

/// Emits the `first` entry of a line, and those after it if the line is a plain list or they are
/// networks. In a table, a second address may be a victim's, so it is only reported.
fn read_line(
    before: &str,
    first: FeedItem<'_>,
    is_table: bool,
    emit: &mut impl FnMut(&str, Result<Entry, LineError>),
) {
    emit(first.text, first.entry);
    // If the first column only looks like an address, the next one is not blocked in its place.
    if first.entry.is_err() {
        return;
    }
    let (mut rest, comment) = split_comment(first.rest);
    let is_list = !is_table && before.chars().all(is_delimiter) && has_only_entries(rest);
    for next in items(rest) {
        if !(is_list || first.is_network() && next.is_network()) {
            break;
        }
        emit(next.text, next.entry);
        rest = next.rest;
    }
    let words = before.split(is_delimiter).chain(rest.split(is_delimiter));
    let mut left_out = words.chain(items(comment).map(|item| item.text));
    if let Some(text) = left_out.find(|text| parse_address(split_host(text).0).is_some()) {
        emit(text, Err(LineError::LeftOut));
    }
}

/// A semicolon after a space starts a comment. Any other is a spreadsheet's separator.
fn split_comment(text: &str) -> (&str, &str) {
    let mut semicolons = text.match_indices(';').map(|(at, _)| at);
    text.split_at(semicolons.find(|&at| text[..at].ends_with([' ', '\t'])).unwrap_or(text.len()))
}

/// Whether `text` has only entries, optionally followed by a dash and a remark.
fn has_only_entries(text: &str) -> bool {
    let rest = items(text).last().map_or(text, |item| item.rest).trim_start_matches(is_delimiter);
    rest.is_empty() || rest.starts_with(DASHES)
}

/// Returns the consecutive items at the start of `text`.
fn items<'a>(text: &'a str) -> impl Iterator<Item = FeedItem<'a>> {
    let next = |text: &'a str| parse_item(text.trim_start_matches(is_delimiter));
    std::iter::successors(next(text), move |item| next(item.rest))
}

/// Returns `None` unless `text` starts with an address or something that resembles one.
fn parse_item(text: &str) -> Option<FeedItem<'_>> {
    let (host, rest) = split_host(text);
    let (entry, rest) = match parse_address(host) {
        Some(first) => parse_entry(first, rest),
        None if host.starts_with(|c: char| c.is_ascii_digit())
            && host.matches('.').count() >= 3 =>
        {
            (Err(LineError::BadAddress), split_word(rest).1)
        }
        None => return None,
    };
    Some(FeedItem { entry, text: &text[..text.len() - rest.len()], rest })
}

/// Parses the entry that starts with `first` and may continue in `text`. Returns the rest too.
fn parse_entry(first: IpAddr, text: &str) -> (Result<Entry, LineError>, &str) {
    let joined = text.trim_start_matches(is_column_padding);
    if let Some(length) = joined.strip_prefix('/') {
        let (length, rest) = split_word(length.trim_start_matches(is_column_padding));
        return (parse_prefix(first, length).map(Entry::Prefix), rest);
    }
    if let Some(last) = joined.strip_prefix(DASHES).or(joined.strip_prefix("to ")) {
        let (last, rest) = split_word(last.trim_start_matches(is_column_padding));
        return match parse_address(last) {
            Some(last) => (parse_range(first, last), rest),
            // A dash that is followed by words starts a remark.
            None if last.starts_with(char::is_alphabetic) && !last.contains(':') => {
                (Ok(Entry::Address(first)), text)
            }
            None => (Err(LineError::NoEnd), rest),
        };
    }
    let (next, rest) = split_word(text.trim_start_matches(is_delimiter));
    match parse_address(next) {
        Some(mask) if first.is_ipv4() && is_mask(mask) => {
            (parse_prefix(first, next).map(Entry::Prefix), rest)
        }
        _ => (Ok(Entry::Address(first)), text),
    }
}

fn parse_range(first: IpAddr, last: IpAddr) -> Result<Entry, LineError> {
    if last < first && last.is_ipv4() == first.is_ipv4() {
        Err(LineError::Backwards)
    } else if first.is_unspecified() && last == IpNet::new_assert(first, 0).broadcast() {
        Err(LineError::Everything)
    } else {
        Ok(Entry::Range(first, last))
    }
}

fn is_mask(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if ip.octets()[0] == 255)
}

/// Whether two addresses with no dash between them are the ends of a range. They are if they bound
/// whole /24s, or one prefix of at least 16 addresses.
fn is_implicit_range(first: IpAddr, last: IpAddr) -> bool {
    let (from, to) = match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => (first.to_bits().into(), last.to_bits().into()),
        (IpAddr::V6(first), IpAddr::V6(last)) => (first.to_bits(), last.to_bits()),
        _ => return false,
    };
    let host_bits = from ^ to;
    let is_prefix = host_bits >= 15 && host_bits & host_bits.wrapping_add(1) == 0;
    let are_whole_24s = first.is_ipv4() && from & 255 == 0 && to & 255 == 255;
    0 < from && from < to && (are_whole_24s || is_prefix && from & host_bits == 0)
}

impl Entry {
    fn expand(self, take: &mut impl FnMut(IpNet)) -> Result<(), LineError> {
        match self {
            Self::Address(ip) => take(ip.into()),
            Self::Prefix(prefix) => take(prefix),
            Self::Range(IpAddr::V4(first), IpAddr::V4(last)) => {
                Ipv4Subnets::new(first, last, 0).for_each(|subnet| take(subnet.into()))
            }
            Self::Range(IpAddr::V6(first), IpAddr::V6(last)) => {
                Ipv6Subnets::new(first, last, 0).for_each(|subnet| take(subnet.into()))
            }
            Self::Range(..) => return Err(LineError::MixedFamilies),
        }
        Ok(())
    }
}

impl FeedItem<'_> {
    /// An invalid item counts as a network, so that it is reported and later networks are still
    /// read.
    fn is_network(&self) -> bool {
        !matches!(self.entry, Ok(Entry::Address(_)))
    }
}

fn parse_prefix(ip: IpAddr, length: &str) -> Result<IpNet, LineError> {
    let length =
        length.parse().ok().or_else(|| ipnet::ipv4_mask_to_prefix(length.parse().ok()?).ok());
    // The length of an IPv4-mapped prefix counts from the start of the IPv6 address.
    let length =
        length.map(|length| if ip.is_ipv4() && length >= 96 { length - 96 } else { length });
    let prefix =
        length.and_then(|length| IpNet::new(ip, length).ok()).ok_or(LineError::BadLength)?;
    // A feed that was truncated inside "/24" would otherwise block a quarter of the Internet.
    let is_wide = prefix.prefix_len() < if ip.is_ipv4() { 16 } else { 32 };
    match prefix.trunc() {
        _ if prefix.prefix_len() < 3 => Err(LineError::TooWide),
        network if network != prefix && is_wide => Err(LineError::HostBits),
        network => Ok(network),
    }
}

/// An IPv4 address may have a port. Feeds pad octets with zeros, which do not mean octal there.
fn parse_address(text: &str) -> Option<IpAddr> {
    let v4 = || {
        let host = text
            .split_once(':')
            .map_or(Some(text), |(host, port)| port.parse::<u16>().ok().map(|_| host))?;
        let mut parts = host.split('.');
        let mut octets = [0; 4];
        for octet in &mut octets {
            *octet = parts
                .next()
                .filter(|part| part.len() <= 3 && !part.starts_with('+'))?
                .parse()
                .ok()?;
        }
        parts.next().is_none().then_some(Ipv4Addr::from(octets).into())
    };
    let v6 = || Some(text.parse::<Ipv6Addr>().ok()?.to_canonical());
    v4().or_else(v6)
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(is_delimiter).unwrap_or(text.len()))
}

/// Splits off the address at the start of `text`. The port after `[2001:db8::1]` is dropped.
fn split_host(text: &str) -> (&str, &str) {
    let end = text.find(|c| is_delimiter(c) || c == '/' || DASHES.contains(&c));
    let (host, rest) = text.split_at(end.unwrap_or(text.len()));
    let port = rest.strip_prefix("]:");
    (host, port.map_or(rest, |port| port.trim_start_matches(|c: char| c.is_ascii_digit())))
}

/// Whether `c` may separate two entries.
fn is_delimiter(c: char) -> bool {
    SEPARATORS.contains(&c) || is_column_padding(c)
}

/// Whether `c` may surround an entry within its column.
fn is_column_padding(c: char) -> bool {
    c != '\t' && is_padding(c) || matches!(c, '[' | ']')
}

fn is_padding(c: char) -> bool {
    c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}' | '\u{200b}' | '\u{1a}')
}

#[cfg(test)]
mod tests;
