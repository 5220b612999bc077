//! The words, signs and quoted texts of an expression.

use std::collections::VecDeque;

use farspan_model::ParseError;

use super::{MAX_LENGTH, SyntaxError};

/// The longer first.
const SYMBOLS: [&str; 15] =
    ["==", "!=", "<=", ">=", "&&", "||", "=", "<", ">", "!", "(", ")", "[", "]", ","];

pub(super) struct FilterLexer {
    remaining: VecDeque<FilterToken>,
    length: usize,
}

pub(super) struct FilterToken {
    pub text: String,
    pub offset: usize,
    pub is_quoted: bool,
}

impl FilterLexer {
    pub fn tokenize(text: &str) -> Result<Self, SyntaxError> {
        if text.len() > MAX_LENGTH {
            return Err((0, ParseError::new("the filter is longer than 8 KiB", "shorten it")));
        }
        let mut remaining = VecDeque::new();
        let mut rest = text.trim_start();
        while let Some(first) = rest.chars().next() {
            let offset = text.len() - rest.len();
            let is_quoted = matches!(first, '"' | '\'');
            let (text, length) = match SYMBOLS.iter().find(|&&sign| rest.starts_with(sign)) {
                Some(&sign) => (sign.into(), sign.len()),
                None if is_quoted => unquote(rest).ok_or((
                    offset,
                    ParseError::new(
                        "this text has no closing quote, or a wrong escape",
                        "write it as in JSON",
                    ),
                ))?,
                None if "“”‘’".contains(first) => {
                    return Err((
                        offset,
                        ParseError::new("this is a typographic quote", "use a plain one (\")"),
                    ));
                }
                None => {
                    let ends = |&(at, c): &(usize, char)| {
                        c.is_whitespace()
                            || SYMBOLS.iter().any(|&sign| rest[at..].starts_with(sign))
                    };
                    let length = rest.char_indices().find(ends).map_or(rest.len(), |(at, _)| at);
                    (rest[..length].into(), length)
                }
            };
            remaining.push_back(FilterToken { text, offset, is_quoted });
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

    /// Takes the next token if it is one of `words`, in any case.
    pub fn accept<'a>(&mut self, words: &[&'a str]) -> Option<&'a str> {
        let next = self.remaining.front().filter(|token| !token.is_quoted)?;
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(&next.text))?;
        self.remaining.pop_front().map(|_| *word)
    }

    pub fn expect<'a>(&mut self, words: &[&'a str], what: &str) -> Result<&'a str, SyntaxError> {
        self.accept(words).ok_or_else(|| self.unexpected(what))
    }

    /// Takes a word or a quoted text.
    pub fn value(&mut self, what: &str) -> Result<FilterToken, SyntaxError> {
        let is_value = self
            .remaining
            .front()
            .is_some_and(|token| token.is_quoted || !SYMBOLS.contains(&token.text.as_str()));
        is_value.then(|| self.remaining.pop_front()).flatten().ok_or_else(|| self.unexpected(what))
    }

    pub fn unexpected(&self, what: &str) -> SyntaxError {
        (
            self.offset(),
            ParseError::new(
                format!("expected {what}"),
                "a filter reads like service == \"web\" and bytes_down > 1MiB",
            ),
        )
    }
}

/// The text that `input` starts with, and the bytes that it takes there.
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
