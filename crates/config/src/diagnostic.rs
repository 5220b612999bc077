//! Configuration errors as the user sees them: the file, the line, a caret and a hint.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use farspan_model::ParseError;
use farspan_wire::Token;

/// A mistake of the user's in the configuration or on the command line. It never shows a secret.
#[derive(Debug)]
pub struct ConfigError(String);

/// A mistake at a place in the text.
#[derive(Debug)]
pub(crate) struct Problem {
    pub span: Range<usize>,
    pub error: ParseError,
}

impl ConfigError {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self(hide_tokens(message.as_ref()))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

impl Problem {
    pub fn render(&self, text: &str, path: &Path) -> ConfigError {
        let (start, end) =
            (text.floor_char_boundary(self.span.start), text.ceil_char_boundary(self.span.end));
        // Only the lines around it, since the renderer's cost grows with all that it is given.
        let first = text[..start].rmatch_indices('\n').nth(1).map_or(0, |(at, _)| at + 1);
        let last = text[end..].find('\n').map_or(text.len(), |at| end + at + 1);
        let (source, path) = (
            hide_secrets(&hide_passwords(&hide_tokens(&text[first..last]))),
            path.display().to_string(),
        );
        let (span, line) = (start - first..end - first, text[..first].matches('\n').count() + 1);
        let report = [Level::ERROR
            .no_name()
            .primary_title(&self.error.problem)
            .element(
                Snippet::source(&source)
                    .line_start(line)
                    .path(&path)
                    .annotation(AnnotationKind::Primary.span(span)),
            )
            .element(Level::HELP.message(&self.error.hint))];
        ConfigError::new(Renderer::plain().render(&report))
    }
}

/// Stars out every token, keeping its length so that spans still hold.
fn hide_tokens(text: &str) -> String {
    let mut pieces = text.split(Token::PREFIX);
    let mut hidden = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest =
            piece.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        hidden.extend([Token::PREFIX, &"*".repeat(piece.len() - rest.len()), rest]);
    }
    hidden
}

/// Stars out what stands between a user and the `@` on a line that may have a URL.
fn hide_passwords(text: &str) -> String {
    let hide = |line: &str| {
        let start = line.find("://").map(|at| at + 3).or_else(|| line.contains("url").then_some(0));
        let start = start.and_then(|start| Some(start + line[start..].find(':')? + 1));
        match start.and_then(|start| Some(start..start + line[start..].rfind('@')?)) {
            Some(span) => {
                [&line[..span.start], &"*".repeat(span.len()), &line[span.end..]].concat()
            }
            None => line.into(),
        }
    };
    text.split_inclusive('\n').map(hide).collect()
}

/// Stars out the rest of each line from the value of a secret on, even under a mistyped key.
fn hide_secrets(text: &str) -> String {
    let hide = |line: &str| {
        let start = line.match_indices('=').map(|(at, _)| at + 1).find(|&at| {
            let key = line[..at - 1]
                .trim_end()
                .rsplit([' ', '\t', '{', ',', '.'])
                .next()
                .unwrap_or_default();
            let key = key.trim_matches(['"', '\'']).to_lowercase();
            let is_near = |name: &str| {
                key.contains(name) || key.len() < 8 && strsim::damerau_levenshtein(name, &key) <= 1
            };
            ["token", "hmac", "secret", "pass"].into_iter().any(is_near)
                && !line[at..].trim_start().starts_with('{')
        });
        let (shown, hidden) = line.split_at(start.unwrap_or(line.len()));
        let stars =
            hidden.bytes().map(|byte| if byte.is_ascii_whitespace() { byte.into() } else { '*' });
        shown.chars().chain(stars).collect::<String>()
    };
    text.split_inclusive('\n').map(hide).collect()
}
