//! The tokens of SQL, by the rules of PostgreSQL's own lexer with `standard_conforming_strings` on.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword or a name, in any case.
    Word(&'a [u8]),
    /// A name, as it stands between its quotes.
    Quoted(&'a [u8]),
    /// A string, likewise.
    Text(&'a [u8]),
    Number,
    Parameter(usize),
    Cast,
    Operator(&'a [u8]),
    Mark(u8),
    /// It never ends.
    Unclear,
}

#[derive(Clone)]
pub struct Tokens<'a>(pub &'a [u8]);

impl Token<'_> {
    /// Whether it is `word` in any case, and not quoted.
    pub fn is_word(&self, word: &str) -> bool {
        matches!(self, Self::Word(own) if own.eq_ignore_ascii_case(word.as_bytes()))
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let token = loop {
            self.0 = self.0.trim_ascii_start();
            break match self.0 {
                [] => return None,
                [b'-', b'-', ..] => {
                    self.run(|byte| !matches!(byte, b'\n' | b'\r'));
                    continue;
                }
                [b'/', b'*', ..] => match self.comment() {
                    Some(_) => continue,
                    None => None,
                },
                [b'e' | b'E', b'\'', ..] => {
                    self.take(1).and_then(|_| self.quoted(true)).map(Token::Text)
                }
                [b'\'', ..] => self.quoted(false).map(Token::Text),
                [b'"', ..] => self.quoted(false).map(Token::Quoted),
                [b'$', b'0'..=b'9', ..] => self
                    .take(1)
                    .map(|_| self.run(|byte| byte.is_ascii_digit()))
                    .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok())
                    .map(Token::Parameter),
                [b'$', ..] => self.dollar_quoted().map(Token::Text),
                [b'0'..=b'9', ..] => {
                    Some(self.run(|byte| matches!(byte, b'0'..=b'9' | b'.'))).map(|_| Token::Number)
                }
                [b':', b':', ..] => self.take(2).map(|_| Token::Cast),
                &[first, ..] if is_letter(first) => Some(Token::Word(
                    self.run(|byte| is_letter(byte) || byte.is_ascii_digit() || byte == b'$'),
                )),
                &[first, ..] if is_operator(first) => self.operator().map(Token::Operator),
                &[mark, ..] => self.take(1).map(|_| Token::Mark(mark)),
            };
        };
        token.or_else(|| self.take(self.0.len()).map(|_| Token::Unclear))
    }
}

impl<'a> Tokens<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn run(&mut self, is_part: impl Fn(u8) -> bool) -> &'a [u8] {
        self.take(self.0.iter().take_while(|&&byte| is_part(byte)).count()).unwrap_or_default()
    }

    /// Such comments nest.
    fn comment(&mut self) -> Option<&'a [u8]> {
        let (mut at, mut depth) = (2, 1usize);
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
        let (quote, mut at) = (self.0[0], 1);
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

    /// It ends before a comment, and in a sign only if it has a character that SQL's own operators lack.
    fn operator(&mut self) -> Option<&'a [u8]> {
        let is_part = |at: &usize| {
            is_operator(self.0[*at])
                && !matches!(self.0[*at..], [b'-', b'-', ..] | [b'/', b'*', ..])
        };
        let mut text =
            &self.0[..(0..self.0.len().min(super::MAX_NAME)).take_while(is_part).count()];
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
    use super::Token::*;
    use super::*;

    fn all(text: &str) -> Vec<Token<'_>> {
        Tokens(text.as_bytes()).collect()
    }

    #[test]
    fn nothing_inside_a_string_or_a_comment_is_a_token() {
        assert_eq!(
            all("/* a /* b */ ; */ 'c'';' -- d\n E'\\';' $x$ $$; $x$ \"e\"\";\" a$b=-$1::f;"),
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
                Mark(b';')
            ]
        );
    }

    #[test]
    fn what_never_ends_is_unclear() {
        for text in [r"E'a\'", "'a", "/* a", "$a$ b", "$"] {
            assert_eq!(all(text), [Unclear], "{text}");
        }
        assert_eq!(all(r"'\' '\d'"), [Text(br"\"), Text(br"\d")]);
    }
}
