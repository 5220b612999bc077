//! Splits a filter into words, symbols and quoted strings.

use std::collections::VecDeque;

use super::{MAX_LENGTH, SyntaxError};

/// The longer symbols come first, so that the longest match wins.
const SYMBOLS: [&str; 15] =
    ["==", "!=", "<=", ">=", "&&", "||", "=", "<", ">", "!", "(", ")", "[", "]", ","];

pub(super) struct Lexer {
    remaining: VecDeque<Token>,
    length: usize,
}

pub(super) struct Token {
    pub text: String,
    pub offset: usize,
    pub is_quoted: bool,
}

impl Lexer {
    pub fn tokenize(text: &str) -> Result<Self, SyntaxError> {
        if text.len() > MAX_LENGTH {
            return Err(SyntaxError::new(0, "the filter is longer than 8 KiB", "shorten it"));
        }
        let mut remaining = VecDeque::new();
        let mut rest = text.trim_start();
        while let Some(first) = rest.chars().next() {
            let offset = text.len() - rest.len();
            let is_quoted = matches!(first, '"' | '\'');
            let (text, length) = match SYMBOLS.iter().find(|&&symbol| rest.starts_with(symbol)) {
                Some(&symbol) => (symbol.into(), symbol.len()),
                None if is_quoted => unquote(rest).ok_or_else(|| {
                    let problem = "this text has no closing quote, or a wrong escape";
                    SyntaxError::new(offset, problem, "write it as in JSON")
                })?,
                None if "“”‘’".contains(first) => {
                    let problem = "this is a typographic quote";
                    return Err(SyntaxError::new(offset, problem, "use a plain one (\")"));
                }
                None => {
                    let is_end = |&(at, c): &(usize, char)| {
                        c.is_whitespace()
                            || SYMBOLS.iter().any(|&symbol| rest[at..].starts_with(symbol))
                    };
                    let length = rest.char_indices().find(is_end).map_or(rest.len(), |(at, _)| at);
                    (rest[..length].into(), length)
                }
            };
            remaining.push_back(Token { text, offset, is_quoted });
            rest = rest[length..].trim_start();
        }
        Ok(Self { remaining, length: text.len() })
    }

    pub fn is_at_end(&self) -> bool {
        self.remaining.is_empty()
    }

    pub fn offset(&self) -> usize {
        self.remaining.front().map_or(self.length, |token| token.offset)
    }

    /// Consumes the next token if it is one of `words`, ignoring case.
    pub fn accept<'a>(&mut self, words: &[&'a str]) -> Option<&'a str> {
        let next = self.remaining.front().filter(|token| !token.is_quoted)?;
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(&next.text))?;
        self.remaining.pop_front().map(|_| *word)
    }

    pub fn expect<'a>(
        &mut self,
        words: &[&'a str],
        expected: &str,
    ) -> Result<&'a str, SyntaxError> {
        self.accept(words).ok_or_else(|| self.unexpected(expected))
    }

    /// Consumes a word or a quoted string.
    pub fn value(&mut self, expected: &str) -> Result<Token, SyntaxError> {
        let is_value = self
            .remaining
            .front()
            .is_some_and(|token| token.is_quoted || !SYMBOLS.contains(&token.text.as_str()));
        is_value
            .then(|| self.remaining.pop_front())
            .flatten()
            .ok_or_else(|| self.unexpected(expected))
    }

    pub fn unexpected(&self, expected: &str) -> SyntaxError {
        let hint = "a filter reads like service == \"web\" and bytes_down > 1MiB";
        SyntaxError::new(self.offset(), format!("expected {expected}"), hint)
    }
}

/// Returns the quoted string at the start of `input`, and its length there in bytes.
fn unquote(input: &str) -> Option<(String, usize)> {
    let mut rest = input.chars();
    let mut text = String::new();
    let quote = rest.next()?;
    loop {
        text.push(match rest.next()? {
            c if c == quote => return Some((text, input.len() - rest.as_str().len())),
            '\\' => match rest.next()? {
                c @ ('"' | '\'' | '\\' | '/') => c,
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'u' => char::from_u32(
                    (0..4).try_fold(0, |code, _| Some(code * 16 + rest.next()?.to_digit(16)?))?,
                )?,
                _ => return None,
            },
            c => c,
        });
    }
}
