//! The tokens of SQL, by the rules of PostgreSQL's own lexer with `standard_conforming_strings` on.

use SqlToken::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SqlToken<'a> {
    /// A keyword or a name, in any case.
    Word(&'a [u8]),
    /// A quoted name, without its quotes.
    Quoted(&'a [u8]),
    /// A string literal, without its quotes.
    Text(&'a [u8]),
    Number,
    Parameter(usize),
    Cast,
    Operator(&'a [u8]),
    Punct(u8),
    /// A string, a quoted name or a comment that never ends.
    Unterminated,
}

#[derive(Clone)]
pub struct Lexer<'a>(pub &'a [u8]);

impl SqlToken<'_> {
    /// Whether the token is the unquoted `word`, in any case.
    pub fn is_word(&self, word: &str) -> bool {
        matches!(self, Self::Word(text) if text.eq_ignore_ascii_case(word.as_bytes()))
    }

    pub fn is_any_word(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is_word(word))
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = SqlToken<'a>;

    fn next(&mut self) -> Option<SqlToken<'a>> {
        let token = loop {
            self.0 = self.0.trim_ascii_start();
            break match self.0 {
                [] => return None,
                [b'-', b'-', ..] => {
                    self.take_matching(|byte| !matches!(byte, b'\n' | b'\r'));
                    continue;
                }
                [b'/', b'*', ..] => match self.comment() {
                    Some(_) => continue,
                    None => None,
                },
                [b'e' | b'E', b'\'', ..] => self.take(1).and_then(|_| self.quoted(true)).map(Text),
                [b'\'', ..] => self.quoted(false).map(Text),
                [b'"', ..] => self.quoted(false).map(Quoted),
                [b'$', b'0'..=b'9', ..] => self
                    .take(1)
                    .map(|_| self.take_matching(|byte| byte.is_ascii_digit()))
                    .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok())
                    .map(Parameter),
                [b'$', ..] => self.dollar_quoted().map(Text),
                [b'0'..=b'9', ..] => {
                    Some(self.take_matching(|byte| matches!(byte, b'0'..=b'9' | b'.')))
                        .map(|_| Number)
                }
                [b':', b':', ..] => self.take(2).map(|_| Cast),
                &[first, ..] if is_letter(first) => Some(Word(self.take_matching(|byte| {
                    is_letter(byte) || byte.is_ascii_digit() || byte == b'$'
                }))),
                &[first, ..] if is_operator(first) => self.operator().map(Operator),
                &[mark, ..] => self.take(1).map(|_| Punct(mark)),
            };
        };
        token.or_else(|| self.take(self.0.len()).map(|_| Unterminated))
    }
}

impl<'a> Lexer<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn take_matching(&mut self, is_part: impl Fn(u8) -> bool) -> &'a [u8] {
        self.take(self.0.iter().take_while(|&&byte| is_part(byte)).count()).unwrap_or_default()
    }

    /// Skips a block comment. These nest.
    fn comment(&mut self) -> Option<&'a [u8]> {
        let mut at = 2;
        let mut depth = 1usize;
        while depth > 0 {
            (at, depth) = match self.0.get(at..at + 2)? {
                b"/*" => (at + 2, depth + 1),
                b"*/" => (at + 2, depth - 1),
                _ => (at + 1, depth),
            };
        }
        self.take(at)
    }

    fn quoted(&mut self, has_escapes: bool) -> Option<&'a [u8]> {
        let quote = self.0[0];
        let mut at = 1;
        loop {
            at += match (*self.0.get(at)?, self.0.get(at + 1)) {
                (b'\\', _) if has_escapes => 2,
                (byte, Some(&next)) if byte == quote && next == quote => 2,
                (byte, _) if byte == quote => return self.take(at + 1).map(|all| &all[1..at]),
                _ => 1,
            };
        }
    }

    fn dollar_quoted(&mut self) -> Option<&'a [u8]> {
        let name = self.0[1..]
            .iter()
            .take_while(|&&byte| is_letter(byte) || byte.is_ascii_digit())
            .count();
        let tag = self.take(name + 2).filter(|tag| tag.ends_with(b"$"))?;
        let text = self.take(memchr::memmem::find(self.0, tag)?);
        self.take(tag.len()).and(text)
    }

    /// An operator ends before a comment. It ends in `+` or `-` only if it has a character that
    /// standard SQL's operators lack.
    fn operator(&mut self) -> Option<&'a [u8]> {
        let is_part = |at: &usize| {
            is_operator(self.0[*at])
                && !matches!(self.0[*at..], [b'-', b'-', ..] | [b'/', b'*', ..])
        };
        let mut text =
            &self.0[..(0..self.0.len().min(super::wire::MAX_NAME)).take_while(is_part).count()];
        let is_standard = text.iter().all(|byte| b"+-*/<>=".contains(byte));
        while is_standard
            && let [start @ .., b'+' | b'-'] = text
            && !start.is_empty()
        {
            text = start;
        }
        self.take(text.len())
    }
}

fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

fn is_operator(byte: u8) -> bool {
    b"+-*/<>=~!@#%^&|`?".contains(&byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> Vec<SqlToken<'_>> {
        Lexer(text.as_bytes()).collect()
    }

    #[test]
    fn nothing_inside_a_string_or_a_comment_is_a_token() {
        assert_eq!(
            tokens("/* a /* b */ ; */ 'c'';' -- d\n E'\\';' $x$ $$; $x$ \"e\"\";\" a$b=-$1::f;"),
            [
                Text(b"c'';"),
                Text(b"\\';"),
                Text(b" $$; "),
                Quoted(b"e\"\";"),
                Word(b"a$b"),
                Operator(b"="),
                Operator(b"-"),
                Parameter(1),
                Cast,
                Word(b"f"),
                Punct(b';')
            ]
        );
    }

    #[test]
    fn a_string_or_comment_that_never_ends_is_one_token() {
        for text in [r"E'a\'", "'a", "/* a", "$a$ b", "$"] {
            assert_eq!(tokens(text), [Unterminated], "{text}");
        }
        assert_eq!(tokens(r"'\' '\d'"), [Text(br"\"), Text(br"\d")]);
    }
}
