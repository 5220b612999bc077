//! Configuration errors as the user sees them: the file, the line, a caret and a hint.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use farspan_model::ParseError;

use crate::redact;

/// A mistake of the user's in the configuration or on the command line. It never shows a secret.
#[derive(Debug)]
pub struct ConfigError(String);

/// A mistake at a place in the text.
#[derive(Debug)]
pub struct SpannedError {
    pub span: Range<usize>,
    pub error: ParseError,
}

impl ConfigError {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self(redact::message(message.as_ref()))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

impl SpannedError {
    pub fn render(&self, text: &str, path: &Path) -> ConfigError {
        let start = text.floor_char_boundary(self.span.start);
        let end = text.ceil_char_boundary(self.span.end);
        let shown = redact::document(text, start);
        // A problem's own words may quote the value, or a part of it.
        let secrets = redact::hidden_parts(&text[start..end], &shown[start..end]);
        let hide = |words: &str| {
            secrets.iter().fold(words.to_owned(), |words, secret| {
                words.replace(&secret.escape_debug().to_string(), "***").replace(secret, "***")
            })
        };
        // Only the lines around it, since the renderer's cost grows with all that it is given.
        let first = text[..start].rmatch_indices('\n').nth(1).map_or(0, |(at, _)| at + 1);
        let last = text[end..].find('\n').map_or(text.len(), |at| end + at + 1);
        let path = path.display().to_string();
        let report = [Level::ERROR
            .no_name()
            .primary_title(hide(&self.error.problem))
            .element(
                Snippet::source(&shown[first..last])
                    .line_start(text[..first].matches('\n').count() + 1)
                    .path(&path)
                    .annotation(AnnotationKind::Primary.span(start - first..end - first)),
            )
            .element(Level::HELP.message(hide(&self.error.hint)))];
        ConfigError::new(Renderer::plain().render(&report))
    }
}
