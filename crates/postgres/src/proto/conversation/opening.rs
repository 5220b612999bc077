//! What a client's next turn starts with, which decides what it asks of a backend. A backend that
//! remembers the name of a custom setting suits a client that sets it before anything can read it.
//! A BEGIN that comes alone does not show that, so it can be answered at once and sent later.

use super::{ProtocolState, statements};
use crate::proto::Catalog;
use crate::proto::wire::sql::{Lexer, SqlToken};
use crate::proto::wire::{Error, FrontendMessage, Message, QueryBatch, put};

/// A statement with no other words reads no setting.
const SETTING_WORDS: [&str; 6] = ["select", "pg_catalog", "set_config", "true", "false", "text"];

impl ProtocolState {
    /// The custom settings that the next message sets before it does anything else.
    pub fn upcoming_settings(&mut self, input: &[u8], catalog: &Catalog) -> Vec<Vec<u8>> {
        let text = match Message::peek(input).ok().flatten().and_then(|it| it.command().ok()?) {
            Some(FrontendMessage::Query(text)) => text,
            Some(FrontendMessage::Parse { statement, .. }) => statements::text(statement),
            Some(FrontendMessage::Bind { name, .. }) => {
                self.statements.get(name).map_or(&[][..], |it| statements::text(&it.body))
            }
            _ => &[],
        };
        let mut verdict = catalog.analyze(leading_settings(text));
        for naming in &verdict.setting_params {
            let values =
                QueryBatch::peek(input).and_then(|batch| batch.parameters).unwrap_or_default();
            let value = values.get(naming.parameter.wrapping_sub(1)).copied().flatten();
            verdict.effects.set_by_parameter(value, naming.scope);
        }
        verdict.effects.custom_settings
    }

    /// Whether the next message is a BEGIN that cannot fail.
    pub fn is_begin_next(input: &[u8]) -> bool {
        QueryBatch::peek(input).and_then(|batch| batch.query).is_some_and(|text| {
            let mut tokens = Lexer(text).filter(|&token| token != SqlToken::Punct(b';'));
            tokens.next().is_some_and(|first| first.is_word("begin")) && tokens.next().is_none()
        })
    }

    /// Answers that BEGIN. The next turn starts with it.
    pub fn defer_begin(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let Some(batch) = QueryBatch::peek(input) else { return Ok(()) };
        self.apply_batch(&batch, None, out)?;
        put(out, b'C', &[b"BEGIN\0"]);
        put(out, b'Z', &[b"T"]);
        self.client_remaining = (batch.length, 0);
        self.turn.is_in_transaction = true;
        Ok(())
    }
}

/// The statements at the start of `text` that only begin a transaction or change settings.
fn leading_settings(text: &[u8]) -> &[u8] {
    let mut tokens = Lexer(text);
    let mut length = 0;
    while let Some(first) = tokens.next() {
        let is_harmless = |token: SqlToken<'_>| match token {
            SqlToken::Word(_) => SETTING_WORDS.iter().any(|word| token.is_word(word)),
            SqlToken::Quoted(_) | SqlToken::Operator(_) | SqlToken::Unterminated => false,
            _ => true,
        };
        let is_command = ["begin", "start", "set"].iter().any(|word| first.is_word(word));
        let mut rest = tokens.by_ref().take_while(|&token| token != SqlToken::Punct(b';'));
        if !((is_command || first.is_word("select"))
            && rest.all(|it| is_command || is_harmless(it)))
        {
            break;
        }
        length = text.len() - tokens.0.len();
    }
    &text[..length]
}
