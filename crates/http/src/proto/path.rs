//! A request's path, in the one normal form that routes, modules, files and the origin
//! all get (RFC 3986 §6.2.2).
//!
//! Origins differ in what they take for a separator, so a path is matched as the most lenient one
//! would read it: decoded, also split at `%2F` and `\`, and without empty segments and
//! `;parameters`. That is its match form. A dot segment that shows only there is refused.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};

use farspan_model::codec::Malformed;
use percent_encoding::percent_decode_str;

const BAD_PATH: Malformed =
    Malformed("its path has a bad escape, a control character or a hidden dot segment");

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestPath {
    normalized: String,
    /// `None` if the match form equals `normalized`.
    match_form: Option<Vec<u8>>,
}

/// Whole segments at the start of a path, in match form.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathPrefix(Box<[u8]>);

/// Finds the longest prefix of a path, with one lookup for each distinct length of prefix.
#[derive(Debug)]
pub struct PrefixMap<T> {
    entries: HashMap<PathPrefix, T>,
    /// The lengths of the prefixes, longest first.
    lengths: Vec<usize>,
}

impl RequestPath {
    /// Normalizes `raw`, which must not include the query.
    pub fn new(raw: &str) -> Result<Self, Malformed> {
        let rest =
            raw.strip_prefix('/').ok_or(Malformed("its path does not start with a slash"))?;
        let is_plain = |pair: &[u8]| match pair[1] {
            b'/' | b'.' => pair[0] != b'/',
            byte => is_unreserved(byte),
        };
        if raw.as_bytes().windows(2).all(is_plain) {
            return Ok(Self { normalized: raw.into(), match_form: None });
        }
        let mut normalized = String::with_capacity(raw.len());
        let mut needs_trailing_slash = false;
        for segment in rest.split('/') {
            let start = normalized.len();
            normalized.push('/');
            push_normalized(segment, &mut normalized)?;
            needs_trailing_slash = true;
            match &normalized[start..] {
                "/.." => normalized.truncate(normalized[..start].rfind('/').unwrap_or(0)),
                "/." => normalized.truncate(start),
                // Two slashes at the start would read as a host in a redirect.
                "/" if start == 0 => normalized.clear(),
                _ => needs_trailing_slash = false,
            }
        }
        normalized.extend(needs_trailing_slash.then_some('/'));
        let mut match_form = Vec::with_capacity(normalized.len());
        for (name, _) in segments(&normalized) {
            if matches!(&name[..], b"." | b"..") {
                return Err(BAD_PATH);
            }
            match_form.push(b'/');
            match_form.extend(name);
        }
        Ok(Self { normalized, match_form: Some(match_form) })
    }

    pub fn as_str(&self) -> &str {
        &self.normalized
    }

    pub fn is_under(&self, prefix: &PathPrefix) -> bool {
        self.leading_segments(prefix.0.len()).is_some_and(|start| *start == *prefix.0)
    }

    /// Matches as Express and IIS do.
    pub fn is_under_ignore_case(&self, prefix: &PathPrefix) -> bool {
        self.leading_segments(prefix.0.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(&prefix.0))
    }

    /// Returns the first `length` bytes of the match form, if they are whole segments.
    fn leading_segments(&self, length: usize) -> Option<&[u8]> {
        let match_form = self.match_form.as_deref().unwrap_or(self.normalized.as_bytes());
        let (start, rest) = match_form.split_at_checked(length)?;
        matches!(rest, [] | [b'/', ..]).then_some(start)
    }

    /// Removes `prefix`, which the path must be under. The rest is empty, or starts with one slash.
    pub fn strip_prefix(&self, PathPrefix(prefix): &PathPrefix) -> String {
        let depth = prefix.iter().filter(|&&byte| byte == b'/').count();
        let end = segments(&self.normalized).take(depth).last().map_or(0, |(_, end)| end);
        let rest = &self.normalized[end..];
        let bare = ["%2F", "%5C"]
            .iter()
            .find_map(|escape| rest.strip_prefix(escape))
            .unwrap_or(rest)
            .trim_start_matches('/');
        if rest.is_empty() { String::new() } else { format!("/{bare}") }
    }
}

impl PathPrefix {
    /// Returns the path of a file `inside` a folder served at this prefix. It has only a match form.
    pub fn join(&self, inside: &[u8]) -> RequestPath {
        RequestPath {
            normalized: String::new(),
            match_form: Some([&self.0[..], b"/", inside].concat()),
        }
    }

    pub fn new(text: &str) -> Result<Self, Malformed> {
        let path = RequestPath::new(text)?;
        let names = segments(&path.normalized).map(|(name, _)| name);
        Ok(Self(names.flat_map(|name| [b'/'].into_iter().chain(name)).collect()))
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether every path under this prefix is under `other` too.
    pub fn is_under(&self, other: &Self) -> bool {
        self.0.strip_prefix(&*other.0).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    }
}

impl Borrow<[u8]> for PathPrefix {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl<T> PrefixMap<T> {
    pub fn get(&self, prefix: &PathPrefix) -> Option<&T> {
        self.entries.get(prefix)
    }

    pub fn longest_match(&self, path: &RequestPath) -> Option<(&PathPrefix, &T)> {
        self.lengths
            .iter()
            .find_map(|&length| self.entries.get_key_value(path.leading_segments(length)?))
    }
}

impl<T> FromIterator<(PathPrefix, T)> for PrefixMap<T> {
    fn from_iter<I: IntoIterator<Item = (PathPrefix, T)>>(entries: I) -> Self {
        let entries: HashMap<_, _> = entries.into_iter().collect();
        let lengths: BTreeSet<_> = entries.keys().map(|prefix| prefix.0.len()).collect();
        Self { entries, lengths: lengths.into_iter().rev().collect() }
    }
}

/// Yields the decoded name of each segment that has one, and where in `normal` the segment ends.
fn segments(normal: &str) -> impl Iterator<Item = (Vec<u8>, usize)> {
    let pieces =
        normal.split('/').flat_map(|piece| piece.split("%2F")).flat_map(|piece| piece.split("%5C"));
    let named = pieces.map(|piece| {
        let end = piece.as_ptr().addr() - normal.as_ptr().addr() + piece.len();
        (percent_decode_str(piece).take_while(|&byte| byte != b';').collect::<Vec<_>>(), end)
    });
    named.filter(|(name, _)| !name.is_empty())
}

fn push_normalized(segment: &str, out: &mut String) -> Result<(), Malformed> {
    let mut bytes = segment.bytes();
    while let Some(first) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        let byte = if first == b'%' {
            (digit().ok_or(BAD_PATH)? << 4 | digit().ok_or(BAD_PATH)?) as u8
        } else {
            first
        };
        match byte {
            _ if byte.is_ascii_control() => return Err(BAD_PATH),
            _ if is_unreserved(byte) || b"!$&'()*+,;=:@[]".contains(&first) => {
                out.push(byte.into())
            }
            _ => out.push_str(percent_encoding::percent_encode_byte(byte)),
        }
    }
    Ok(())
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_way_to_write_a_path_is_under_its_prefix() {
        let admin = PathPrefix::new("/admin/").unwrap();
        for (raw, normal, below) in [
            ("/admin", "/admin", ""),
            ("//admin//x/", "/admin//x/", "/x/"),
            ("/%61dmin/./é", "/admin/%C3%A9", "/%C3%A9"),
            ("/../x/%2e%2E/admin/x/..", "/admin/", "/"),
            ("/admin%2fx%2fy", "/admin%2Fx%2Fy", "/x%2Fy"),
            ("/admin\\x", "/admin%5Cx", "/x"),
            ("/;a/admin;b/x;c", "/;a/admin;b/x;c", "/x;c"),
        ] {
            let path = RequestPath::new(raw).unwrap();
            assert!(
                path.is_under(&admin) && path.is_under(&PathPrefix::new("/").unwrap()),
                "{raw}"
            );
            assert_eq!((path.as_str(), &*path.strip_prefix(&admin)), (normal, below));
        }
        for raw in ["/administrator", "/", "/x/admin", "/%2561dmin"] {
            assert!(!RequestPath::new(raw).unwrap().is_under(&admin), "{raw}");
        }
        for raw in [
            "",
            "*",
            "/%",
            "/%zz",
            "/%00",
            "/a%0d%0a",
            "/x/..%2Fadmin",
            "/x/..;/admin",
            "/x\\..\\admin",
        ] {
            assert!(RequestPath::new(raw).is_err(), "{raw}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default() })]

        #[test]
        fn a_normal_path_stays_as_it_is_and_has_no_dot_segment(raw in r"/(/|\.|a|;|%2[eEfF5]|%5c|\\){0,10}") {
            if let Ok(path) = RequestPath::new(&raw) {
                prop_assert_eq!(&RequestPath::new(path.as_str()).unwrap().normalized, &path.normalized);
                let decoded = percent_decode_str(path.as_str()).decode_utf8_lossy();
                prop_assert!(!decoded.split(['/', '\\']).any(|segment| segment == "." || segment == "..") && !path.normalized.starts_with("//"));
            }
        }
    }
}
