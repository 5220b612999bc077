//! Typed access to a TOML document, with the position of each value. Serde's derives would lose the
//! position and the cause of an error wherever a key takes more than one form.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use farspan_model::ParseError;
use farspan_model::units::parse_duration;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::diagnostic::SpannedError;

pub type Result<T, E = SpannedError> = std::result::Result<T, E>;

/// A table that holds known keys only.
pub struct Table<'a> {
    entries: &'a DeTable<'a>,
    name: &'a str,
    span: Range<usize>,
}

/// A value, and the key that it stands under.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

/// Keys that are often put in the wrong table, and where they belong. Suggesting a similar key
/// would mislead.
const MISPLACED: [(&str, &str); 3] = [
    ("expose", "[mesh]"),
    ("accept_publish", "[mesh] or [[site]]"),
    ("send_proxy_protocol", "[[forward]] or [[publish]]"),
];

/// Each table or list takes a kilobyte of memory to parse, however short it is.
const MAX_TABLES: usize = 400_000;

/// Parses as much of `text` as it can, and ignores errors.
pub fn parse_lenient(text: &str) -> DeTable<'_> {
    let text = text.trim_start_matches('\u{feff}');
    DeTable::parse_recoverable(if count_tables(text).is_ok() { text } else { "" }).0.into_inner()
}

pub fn document(text: &str) -> Result<Spanned<DeTable<'_>>> {
    count_tables(text)?;
    DeTable::parse(text).map_err(|error| {
        let span = error.span().unwrap_or(0..0);
        let hint = syntax_hint(text, span.start, error.message());
        SpannedError { span, error: ParseError::new(error.message(), hint) }
    })
}

/// The parser's errors have no kind, so a duplicate key can be told only by its `message`. If that
/// text ever changes, the user gets the general hint.
fn syntax_hint(text: &str, offset: usize, message: &str) -> &'static str {
    let (before, after) = text.split_at(text.floor_char_boundary(offset));
    let line = after.lines().next().unwrap_or_default();
    if line.contains(['“', '”', '‘', '’']) {
        "use plain quotes (\"), not typographic ones"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "the line has a special space, such as a no-break space; type it again"
    } else if !message.contains("duplicate key") {
        "the file is TOML: each line is key = value, and text goes in quotes"
    } else if before.ends_with('[') {
        "the file has that section already, so move these keys into it; a service starts with two \
         brackets, as in [[forward]]"
    } else {
        "each key stands once in its table, and each service starts with its own [[forward]]"
    }
}

fn count_tables(text: &str) -> Result<()> {
    use toml_parser::lexer::TokenKind::{Dot, LeftCurlyBracket, LeftSquareBracket};
    let tokens = toml_parser::Source::new(text).lex();
    let mut openers =
        tokens.filter(|token| [Dot, LeftCurlyBracket, LeftSquareBracket].contains(&token.kind()));
    openers.nth(MAX_TABLES).map_or(Ok(()), |token| {
        let error = ParseError::new(
            "a file has at most 400,000 tables and lists",
            "share its services among several nodes",
        );
        Err(SpannedError { span: token.span().start()..token.span().end(), error })
    })
}

impl<'a> Table<'a> {
    pub fn new(
        entries: &'a DeTable<'a>,
        name: &'a str,
        span: Range<usize>,
        keys: &[&str],
    ) -> Result<Self> {
        let unknown = entries.keys().filter(|key| !keys.contains(&key.as_ref().as_ref()));
        let Some(unknown) = unknown.min_by_key(|key| key.span().start) else {
            return Ok(Self { entries, name, span });
        };
        let span = unknown.span();
        let typed = unknown.as_ref();
        let problem = format!("unknown key `{}` in {name}", typed.escape_debug());
        let error = match MISPLACED.iter().find(|(key, _)| *key == typed) {
            Some((_, table)) => ParseError::new(problem, format!("it belongs in {table}")),
            None => {
                // A service takes `nodes` only in a fleet's revision, so it is not suggested.
                let is_useful = |key: &&str| *key != "nodes" || !name.starts_with("[[");
                let keys: Vec<_> = keys.iter().copied().filter(is_useful).collect();
                ParseError::with_suggestion(problem, typed, &keys)
            }
        };
        Err(SpannedError { span, error })
    }

    pub fn get(&self, key: &'a str) -> Option<Value<'a>> {
        self.entries.get(key).map(|value| Value { key, value })
    }

    pub fn require(&self, key: &'a str, example: &str) -> Result<Value<'a>> {
        self.get(key).ok_or_else(|| SpannedError {
            span: self.span.clone(),
            error: ParseError::new(
                format!("{} needs `{key}`", self.name),
                format!("add, for example, {key} = \"{example}\""),
            ),
        })
    }

    pub fn optional<T>(
        &self,
        key: &'a str,
        read: impl FnOnce(Value<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Reads a key that has a default.
    pub fn or_default<T: Default>(
        &self,
        key: &'a str,
        read: impl FnOnce(Value<'a>) -> Result<T>,
    ) -> Result<T> {
        Ok(self.optional(key, read)?.unwrap_or_default())
    }

    /// A list that may be left out, but not empty.
    pub fn nonempty_list<T>(
        &self,
        key: &'a str,
        read: impl FnMut(Value<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.or_default(key, |all| all.nonempty_list(read))
    }

    /// A list that may be left out or empty.
    pub fn list<T>(
        &self,
        key: &'a str,
        read: impl FnMut(Value<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.or_default(key, |all| all.list(read))
    }

    /// Fails with an error at `key` if the table has that key.
    pub fn forbid(&self, key: &'a str, why: &str, hint: &str) -> Result<()> {
        self.get(key).map_or(Ok(()), |value| Err(value.error(format!("`{key}` {why}"), hint)))
    }
}

impl<'a> Value<'a> {
    pub fn all_in(entries: &'a DeTable<'a>) -> impl Iterator<Item = Self> {
        entries.iter().map(|(key, value)| Self { key: key.as_ref(), value })
    }

    pub fn key(self) -> &'a str {
        self.key
    }

    /// The entries of a table, or the items of a list, which stand under its own key.
    pub fn children(self) -> impl Iterator<Item = Self> {
        let items = self.value.get_ref().as_array().into_iter().flatten();
        let entries = self.value.get_ref().as_table().into_iter().flat_map(Self::all_in);
        items.map(move |value| Self { value, ..self }).chain(entries)
    }

    pub fn child(self, key: &str) -> Option<Self> {
        self.children().find(|child| child.key == key)
    }

    pub fn is_table(self) -> bool {
        matches!(self.value.get_ref(), DeValue::Table(_))
    }

    pub fn table(self, name: &'a str, keys: &[&str]) -> Result<Table<'a>> {
        match self.value.get_ref() {
            DeValue::Table(entries) => Table::new(entries, name, self.value.span(), keys),
            _ => Err(self.type_error(
                "a table",
                format!("write {name} on a line of its own, with its keys below"),
            )),
        }
    }

    /// Reads a table of tables whose names the user chooses, as `example` shows.
    pub fn named_tables<T>(
        self,
        example: &str,
        mut read: impl FnMut(&str, Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let hint = format!("start each with a line like {example}");
        if !self.is_table() {
            return Err(self.type_error("tables", hint));
        }
        self.pairs(example, |name, value| match value.is_table() {
            true => read(name, value),
            false => Err(value.type_error("tables", &hint)),
        })
    }

    /// Reads a table whose keys the user chooses.
    pub fn pairs<T>(
        self,
        example: &str,
        mut read: impl FnMut(&str, Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let DeValue::Table(entries) = self.value.get_ref() else {
            return Err(self.type_error("a table", format!("write it like {example}")));
        };
        entries.iter().map(|(name, value)| read(name.as_ref(), Self { value, ..self })).collect()
    }

    /// The items of a list. One value counts as a list of one.
    pub fn list<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        match self.value.get_ref() {
            DeValue::Array(_) => self.children().map(read).collect(),
            _ => [self].into_iter().map(read).collect(),
        }
    }

    pub fn nonempty_list<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.list(read)?;
        if items.is_empty() {
            return Err(self
                .error(format!("`{}` is an empty list", self.key), "give it at least one value"));
        }
        Ok(items)
    }

    pub fn parse<T: FromStr<Err = ParseError>>(self) -> Result<T> {
        self.parse_with(str::parse)
    }

    pub fn parse_with<T>(
        self,
        parse: impl FnOnce(&str) -> std::result::Result<T, ParseError>,
    ) -> Result<T> {
        let located = |error| SpannedError { span: self.value.span(), error };
        match self.value.get_ref() {
            DeValue::String(text) => parse(text.trim()).map_err(located),
            // The parser knows best what a bare number lacks, such as a unit or an address.
            DeValue::Integer(number) => match parse(number.as_str()) {
                Ok(_) => Err(self.type_error("text", "put it in quotes")),
                Err(error) => Err(located(error)),
            },
            _ => Err(self.type_error("text", "write one value, in quotes")),
        }
    }

    /// A string exactly as it was written.
    pub fn text(self) -> Result<String> {
        let text = self.value.get_ref().as_str();
        text.map(String::from).ok_or_else(|| self.type_error("text", "write one value, in quotes"))
    }

    /// Matches the text against `words`, ignoring case. `what` names the choice in an error.
    pub fn keyword<T: Copy>(self, what: &str, words: &[(&str, T)]) -> Result<T> {
        self.parse_with(|text| {
            let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            found.map(|&(_, value)| value).ok_or_else(|| {
                let words: Vec<_> = words.iter().map(|(word, _)| format!("{word:?}")).collect();
                ParseError::new(
                    format!("{text:?} is not {what}"),
                    format!("write one of {}", words.join(", ")),
                )
            })
        })
    }

    pub fn duration(self) -> Result<Duration> {
        self.parse_with(parse_duration)
    }

    pub fn boolean(self) -> Result<bool> {
        self.value
            .get_ref()
            .as_bool()
            .ok_or_else(|| self.type_error("true or false", "write it without quotes"))
    }

    /// A relative path is resolved against `folder`.
    pub fn path(self, folder: &Path) -> Result<PathBuf> {
        debug_assert!(
            ["state_dir", "allow_sockets"].contains(&self.key)
                || crate::references::reference(self.key, "", folder).is_some(),
            "the sandbox does not know that `{}` names a file",
            self.key
        );
        self.parse_with(|text| match text {
            "" => Err(ParseError::new("the path is empty", "give a path, or remove the key")),
            _ if text.contains("-----BEGIN") => Err(ParseError::new(
                format!("`{}` takes the path of a file, not the file's text", self.key),
                "save the text as a file, and give its path here",
            )),
            _ if text.starts_with('~') => {
                Err(ParseError::new("only a shell expands ~", "write the path in full"))
            }
            _ => Ok(folder.join(text)),
        })
    }

    /// A whole number from 1 to `max`.
    pub fn count(self, max: usize) -> Result<usize> {
        let hint = format!("write a whole number from 1 to {max}, without quotes");
        let DeValue::Integer(number) = self.value.get_ref() else {
            return Err(self.type_error("a number", hint));
        };
        let number = usize::from_str_radix(number.as_str(), number.radix()).ok();
        number
            .filter(|number| (1..=max).contains(number))
            .ok_or_else(|| self.error(format!("`{}` is out of range", self.key), hint))
    }

    pub fn error(self, problem: impl Into<String>, hint: impl Into<String>) -> SpannedError {
        SpannedError { span: self.value.span(), error: ParseError::new(problem, hint) }
    }

    fn type_error(self, wanted: &str, hint: impl Into<String>) -> SpannedError {
        self.error(
            format!("`{}` takes {wanted}, not this {}", self.key, self.value.get_ref().type_str()),
            hint,
        )
    }
}

/// Layout, comments and the order of a table's keys do not change the hash.
impl Hash for Value<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
        match self.value.get_ref() {
            DeValue::Array(_) | DeValue::Table(_) => Vec::from_iter(self.children()).hash(state),
            scalar => format!("{scalar:?}").hash(state),
        }
    }
}
