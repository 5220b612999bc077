//! Looks ahead at the start of a client's next turn, to learn which backends suit it. A backend
//! that has the name of a custom setting suits a client that sets it before anything can read it. A
//! BEGIN that comes alone does not show that, so it can be answered at once and sent later.

use super::{ProtocolState, statements};
use crate::proto::Catalog;
use crate::proto::lexer::SqlToken::*;
use crate::proto::lexer::{Lexer, SqlToken};
use crate::proto::wire::FrontendMessage::*;
use crate::proto::wire::{ErrorResponse, FrontendMessage, QueryBatch, put, tag};

/// A statement with no other words reads no setting.
const SETTING_WORDS: [&str; 6] = ["select", "pg_catalog", "set_config", "true", "false", "text"];

impl ProtocolState {
    /// The custom settings that the next message sets before it does anything else.
    pub fn upcoming_settings(&mut self, input: &[u8], catalog: &Catalog) -> Vec<Vec<u8>> {
        let text = match FrontendMessage::peek(input) {
            Some(Query(text)) => text,
            Some(Parse { statement, .. }) => statements::text(statement),
            Some(Bind { name, .. }) => self
                .statements
                .get(name)
                .map_or(&[][..], |statement| statements::text(&statement.body)),
            _ => &[],
        };
        let mut analysis = catalog.analyze(leading_settings(text));
        for param in &analysis.setting_params {
            let values =
                QueryBatch::peek(input).and_then(|batch| batch.parameters).unwrap_or_default();
            analysis.effects.set_by_parameter(param.value(&values), param.scope);
        }
        analysis.effects.custom_settings
    }

    /// Whether the next message is a BEGIN that cannot fail.
    pub fn is_begin_next(input: &[u8]) -> bool {
        QueryBatch::peek(input).and_then(|batch| batch.query).is_some_and(|text| {
            let mut tokens = Lexer(text).filter(|&token| token != Punct(b';'));
            tokens.next().is_some_and(|first| first.is_word("begin")) && tokens.next().is_none()
        })
    }

    /// Answers a lone BEGIN without a backend. The next turn sends it first.
    pub fn defer_begin(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<(), ErrorResponse> {
        let Some(batch) = QueryBatch::peek(input) else { return Ok(()) };
        self.apply_batch(&batch, None, out)?;
        put(out, tag::COMMAND_COMPLETE, &[b"BEGIN\0"]);
        put(out, tag::READY_FOR_QUERY, &[b"T"]);
        self.bytes_to_drop = batch.length;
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
            Word(_) => token.is_any_word(&SETTING_WORDS),
            Quoted(_) | Operator(_) | Unterminated => false,
            _ => true,
        };
        let is_command = first.is_any_word(&["begin", "start", "set"]);
        let mut rest = tokens.by_ref().take_while(|&token| token != Punct(b';'));
        if !((is_command || first.is_word("select"))
            && rest.all(|token| is_command || is_harmless(token)))
        {
            break;
        }
        length = text.len() - tokens.0.len();
    }
    &text[..length]
}
