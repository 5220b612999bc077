//! Redacts the secrets in text that an error is about to show. The text may not be valid TOML, so
//! this works on tokens, and hides anything doubtful. Each hidden byte becomes one asterisk, which
//! keeps every span valid.

use std::ops::Range;

use toml_parser::Source;
use toml_parser::lexer::TokenKind::{self, *};

/// How every join token starts.
const JOIN_TOKEN_PREFIX: &str = "farspan1_";

/// A key holds a secret if it contains one of these words, or is one typing error away from one.
const SECRET_WORDS: [&str; 6] = ["token", "hmac", "secret", "pass", "authorization", "cookie"];
/// These keys hold a secret as well. A health check's `send` may log in.
const SECRET_KEYS: [&str; 3] = ["join", "send", "pwd"];
/// Text that contains one of these is a PEM key or a libpq string, and so a secret under any key.
const SECRET_CONTENTS: [&str; 3] = ["-----BEGIN", "PRIVATE KEY", "password="];

/// A shorter part of a secret would match the ordinary words of a message.
const MIN_PART: usize = 4;
/// A message quotes one value, and no secret has more words than this.
const MAX_PARTS: usize = 256;

struct Token<'a> {
    kind: TokenKind,
    span: Range<usize>,
    text: &'a str,
}

/// Redacts a TOML document. If the token at the offset `mistake` is a key, its value is hidden too,
/// because the key may be a misspelt secret.
pub(crate) fn document(text: &str, mistake: usize) -> String {
    let tokens: Vec<_> = Source::new(text)
        .lex()
        .filter(|token| !matches!(token.kind(), Whitespace | Eof))
        .map(|token| {
            let span = token.span().start()..token.span().end();
            Token { kind: token.kind(), text: &text[span.clone()], span }
        })
        .collect();
    let mut hidden = Vec::new();
    let mut index = 0;
    while let Some(token) = tokens.get(index) {
        let rest = &tokens[index + 1..];
        let is_unknown = mistake == token.span.start && starts_with(rest, Equals);
        let name = key_name(token, rest).unwrap_or_default();
        let value = if is_unknown || names_secret(name) && !names_source(rest) {
            // The lexer takes `secret:"x"` as one word.
            if token.kind == Atom {
                hidden.push(token.span.start + name.len()..token.span.end);
            }
            let value = &rest[..secret_length(rest)];
            let after_equals = &value[usize::from(starts_with(value, Equals))..];
            hidden.extend(after_equals.iter().map(|token| token.span.clone()));
            value
        } else if name.ends_with("headers") {
            let fields = &rest[..fields_length(rest)];
            hidden.extend(field_values(fields));
            fields
        } else if name == "users" {
            hidden.extend(inline_passwords(rest));
            &[]
        } else if token.kind == Comment {
            let comment = token.text.to_lowercase();
            if SECRET_WORDS.iter().any(|word| comment.contains(word)) {
                hidden.push(token.span.start + 1..token.span.end);
            }
            &[]
        } else if SECRET_CONTENTS.iter().any(|mark| token.text.contains(mark)) {
            let value = &rest[..secret_length(rest)];
            hidden.extend([token].into_iter().chain(value).map(|token| token.span.clone()));
            value
        } else {
            &[]
        };
        index += 1 + value.len();
    }
    let mut bytes = text.as_bytes().to_vec();
    for byte in hidden.into_iter().flatten() {
        if !bytes[byte].is_ascii_whitespace() {
            bytes[byte] = b'*';
        }
    }
    hide_passwords(&hide_join_tokens(&String::from_utf8_lossy(&bytes)), true)
}

/// Redacts the secrets that their form alone gives away: join tokens and passwords in URLs.
pub(crate) fn message(text: &str) -> String {
    hide_passwords(&hide_join_tokens(text), false)
}

/// The words of `text` that are hidden in `redacted`.
pub(crate) fn hidden_parts(text: &str, redacted: &str) -> Vec<String> {
    let is_hidden = |at: usize, c| redacted.as_bytes()[at] == b'*' && !['"', '\''].contains(&c);
    let hidden: String =
        text.char_indices().map(|(at, c)| if is_hidden(at, c) { c } else { ' ' }).collect();
    hidden
        .split(' ')
        .filter(|part| part.len() >= MIN_PART)
        .take(MAX_PARTS)
        .map(Into::into)
        .collect()
}

/// The key that `token` may be meant as, even if a colon or nothing follows in place of `=`.
fn key_name<'a>(token: &Token<'a>, rest: &[Token<'_>]) -> Option<&'a str> {
    let is_assigned = rest.first().is_some_and(|next| next.text.starts_with(['=', ':']));
    match token.kind {
        Atom => token.text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next(),
        BasicString | LiteralString if is_assigned => Some(token.text.trim_matches(['"', '\''])),
        _ => None,
    }
}

fn names_secret(key: &str) -> bool {
    let key = key.to_lowercase();
    let is_near = |word: &&str| {
        key.contains(word)
            || key.len() <= word.len() + 1 && strsim::damerau_levenshtein(word, &key) <= 1
    };
    SECRET_WORDS.iter().any(is_near) || SECRET_KEYS.contains(&&*key)
}

/// Whether the tokens after a key are `= { file` or `= { env`, which only say where a secret is.
fn names_source(rest: &[Token<'_>]) -> bool {
    matches!(rest, [equals, brace, source, ..]
        if equals.kind == Equals && brace.text == "{" && ["file", "env"].contains(&source.text))
}

/// How many of the tokens after a secret's key may belong to its value. A secret that lacks its
/// quotes, or was pasted over several lines, goes on until a line clearly starts something else.
fn secret_length(rest: &[Token<'_>]) -> usize {
    (0..rest.len())
        .find(|&index| rest[index].kind == Newline && starts_entry(&rest[index + 1..]))
        .unwrap_or(rest.len())
}

fn starts_entry(line: &[Token<'_>]) -> bool {
    match line {
        [first, ..] if first.text.starts_with(['[', ']', '{', '}']) => true,
        // Base64 ends in `=`, but no value follows that. The file's own keys are in lower case.
        [key, equals, value, ..] if equals.kind == Equals => {
            key.text.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
                && !matches!(value.kind, Equals | Newline)
                && !["\"", "'"].contains(&value.text)
        }
        _ => false,
    }
}

/// How many of the tokens after a key like `request_headers` belong to its table.
fn fields_length(rest: &[Token<'_>]) -> usize {
    let is_section = starts_with(rest, RightSquareBracket);
    let mut depth = 0_usize;
    for (index, token) in rest.iter().enumerate() {
        match token.kind {
            Newline if is_section && starts_with(&rest[index + 1..], LeftSquareBracket) => {
                return index;
            }
            _ if is_section => {}
            LeftCurlyBracket => depth += 1,
            RightCurlyBracket if depth > 1 => depth -= 1,
            RightCurlyBracket => return index,
            Newline if depth == 0 => return index,
            _ => {}
        }
    }
    rest.len()
}

/// Any header field may carry a credential, so only the fields' names are shown.
fn field_values<'a>(fields: &'a [Token<'_>]) -> impl Iterator<Item = Range<usize>> + 'a {
    fields.iter().enumerate().filter_map(|(index, token)| {
        let is_word = token.kind.encoding().is_some() || token.kind == Atom;
        let is_name = index > 0
            && matches!(fields[index - 1].kind, Newline | Comma | Dot | LeftCurlyBracket)
            && fields.get(index + 1).is_some_and(|next| matches!(next.kind, Equals | Dot));
        (is_word && !is_name).then(|| token.span.clone())
    })
}

/// The passwords in `users = ["name:password"]`, a form that other programs take.
fn inline_passwords<'a>(rest: &'a [Token<'_>]) -> impl Iterator<Item = Range<usize>> + 'a {
    let is_in_list = |token: &&Token<'_>| {
        token.kind.encoding().is_some()
            || matches!(token.kind, Equals | LeftSquareBracket | Comma | Newline | Comment)
    };
    let list = rest.iter().take_while(is_in_list);
    list.filter_map(|token| Some(token.span.start + token.text.find(':')? + 1..token.span.end))
}

fn starts_with(tokens: &[Token<'_>], kind: TokenKind) -> bool {
    tokens.first().is_some_and(|token| token.kind == kind)
}

fn hide_join_tokens(text: &str) -> String {
    let mut pieces = text.split(JOIN_TOKEN_PREFIX);
    let mut hidden = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest =
            piece.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        hidden.extend([JOIN_TOKEN_PREFIX, &"*".repeat(piece.len() - rest.len()), rest]);
    }
    hidden
}

/// Hides the text between a user name and the last `@` on a line with a URL. In a file, the URL may
/// lack its scheme.
fn hide_passwords(text: &str, is_file: bool) -> String {
    let hide = |line: &str| {
        let start = line.find("://").map(|at| at + 3).or(is_file.then_some(0))?;
        let start = start + line[start..].find(':')? + 1;
        let end = start + line[start..].rfind('@')?;
        // A target has a port before its `@`. The hints spell a URL's form with PASSWORD.
        let is_port = |before: &str| {
            let port = before.rsplit(':').next().unwrap_or_default();
            !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
        };
        let is_target = !line.contains("://")
            && !line.contains("url")
            && line.split('@').rev().skip(1).all(is_port);
        (!is_target && &line[start..end] != "PASSWORD")
            .then(|| [&line[..start], &"*".repeat(end - start), &line[end..]].concat())
    };
    text.split_inclusive('\n').map(|line| hide(line).unwrap_or_else(|| line.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_in_any_form_and_the_text_keeps_its_length() {
        for text in [
            "secret = 'hunter2'",
            "secret:hunter2",
            "secrte = hunter2",
            "# the token was hunter2",
            "users = ['ana:hunter2']",
            "request_headers = { X-Key = 'hunter2' }",
            "url = 'postgres://ana:hunter2@db/app'",
            "name = 'farspan1_hunter2'",
        ] {
            let redacted = document(text, usize::MAX);
            assert!(!redacted.contains("hunter2") && redacted.len() == text.len(), "{redacted}");
        }
    }

    #[test]
    fn a_target_and_the_source_of_a_secret_stay_readable() {
        let text = "to = 'db:5432@ams'\nsecret = { file = 'key.txt' }";
        assert_eq!(document(text, usize::MAX), text);
    }
}
