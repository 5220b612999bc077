//! Configuration errors as the user sees them: the file, the line, a caret and a hint.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use farspan_model::ParseError;

use crate::redact;

/// A user's mistake in the configuration or on the command line. Its text never shows a secret.
#[derive(Debug)]
pub struct ConfigError(String);

/// A mistake at a range of bytes in a document.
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
    /// Formats the error with an excerpt of `text`, which is the content of the file at `path`.
    pub fn render(&self, text: &str, path: &Path) -> ConfigError {
        let start = text.floor_char_boundary(self.span.start);
        let end = text.ceil_char_boundary(self.span.end);
        let redacted = redact::document(text, start);
        // The message itself may quote the value, or a part of it.
        let secrets = redact::hidden_parts(&text[start..end], &redacted[start..end]);
        let hide = |message: &str| {
            secrets.iter().fold(message.to_owned(), |message, secret| {
                message.replace(&secret.escape_debug().to_string(), "***").replace(secret, "***")
            })
        };
        // The renderer gets only the nearby lines, since its cost grows with its input.
        let first = text[..start].rmatch_indices('\n').nth(1).map_or(0, |(at, _)| at + 1);
        let last = text[end..].find('\n').map_or(text.len(), |at| end + at + 1);
        let path = path.display().to_string();
        let report = [Level::ERROR
            .no_name()
            .primary_title(hide(&self.error.problem))
            .element(
                Snippet::source(&redacted[first..last])
                    .line_start(text[..first].matches('\n').count() + 1)
                    .path(&path)
                    .annotation(AnnotationKind::Primary.span(start - first..end - first)),
            )
            .element(Level::HELP.message(hide(&self.error.hint)))];
        ConfigError::new(Renderer::plain().render(&report))
    }
}
