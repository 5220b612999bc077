//! The words, signs and quoted texts of an expression.

use std::collections::VecDeque;

use farspan_model::ParseError;

use super::{MAX_LENGTH, Problem};

/// The longer first.
const SIGNS: [&str; 15] =
    ["==", "!=", "<=", ">=", "&&", "||", "=", "<", ">", "!", "(", ")", "[", "]", ","];

pub(super) struct Tokens {
    left: VecDeque<Token>,
    length: usize,
}

pub(super) struct Token {
    pub text: String,
    pub at: usize,
    pub is_quoted: bool,
}

impl Tokens {
    pub fn read(text: &str) -> Result<Self, Problem> {
        if text.len() > MAX_LENGTH {
            return Err((0, ParseError::new("the filter is longer than 8 KiB", "shorten it")));
        }
        let (mut left, mut rest) = (VecDeque::new(), text.trim_start());
        while let Some(first) = rest.chars().next() {
            let (at, is_quoted) = (text.len() - rest.len(), matches!(first, '"' | '\''));
            let (text, length) = match SIGNS.iter().find(|&&sign| rest.starts_with(sign)) {
                Some(&sign) => (sign.into(), sign.len()),
                None if is_quoted => unquote(rest).ok_or((
                    at,
                    ParseError::new(
                        "this text has no closing quote, or a wrong escape",
                        "write it as in JSON",
                    ),
                ))?,
                None if "“”‘’".contains(first) => {
                    return Err((
                        at,
                        ParseError::new("this is a typographic quote", "use a plain one (\")"),
                    ));
                }
                None => {
                    let ends = |&(at, c): &(usize, char)| {
                        c.is_whitespace() || SIGNS.iter().any(|&sign| rest[at..].starts_with(sign))
                    };
                    let length = rest.char_indices().find(ends).map_or(rest.len(), |(at, _)| at);
                    (rest[..length].into(), length)
                }
            };
            left.push_back(Token { text, at, is_quoted });
            rest = rest[length..].trim_start();
        }
        Ok(Self { left, length: text.len() })
    }

    pub fn is_at_end(&self) -> bool {
        self.left.is_empty()
    }

    pub fn at(&self) -> usize {
        self.left.front().map_or(self.length, |token| token.at)
    }

    /// Takes the next token if it is one of `words`, in any case.
    pub fn take<'a>(&mut self, words: &[&'a str]) -> Option<&'a str> {
        let next = self.left.front().filter(|token| !token.is_quoted)?;
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(&next.text))?;
        self.left.pop_front().map(|_| *word)
    }

    pub fn expect<'a>(&mut self, words: &[&'a str], what: &str) -> Result<&'a str, Problem> {
        self.take(words).ok_or_else(|| self.unexpected(what))
    }

    /// Takes a word or a quoted text.
    pub fn value(&mut self, what: &str) -> Result<Token, Problem> {
        let is_value = self
            .left
            .front()
            .is_some_and(|token| token.is_quoted || !SIGNS.contains(&token.text.as_str()));
        is_value.then(|| self.left.pop_front()).flatten().ok_or_else(|| self.unexpected(what))
    }

    pub fn unexpected(&self, what: &str) -> Problem {
        (
            self.at(),
            ParseError::new(
                format!("expected {what}"),
                "a filter reads like service == \"web\" and bytes_down > 1MiB",
            ),
        )
    }
}

/// The text that `input` starts with, and the bytes that it takes there.
fn unquote(input: &str) -> Option<(String, usize)> {
    let (mut rest, mut text) = (input.chars(), String::new());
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
