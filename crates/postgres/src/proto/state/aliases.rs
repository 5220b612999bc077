//! On a backend, statements have the pool's names, and clients share them. SQL that lists or runs
//! prepared statements must see only the client's, under the client's names. So the pool prepares
//! them under those names just before such SQL, and closes them before the next statement.

use super::Expect;
use super::frontend::QuerySender;
use crate::proto::Analysis;
use crate::proto::analyze::Analyzer;
use crate::proto::wire::{put, tag};

/// How many EXECUTEs are followed for one statement, counting nested ones.
const MAX_EXECUTIONS: usize = 2048;

impl QuerySender<'_> {
    /// Adds the effects of the statements that SQL's EXECUTE runs to `analysis`.
    pub(super) fn follow_executions(&mut self, analysis: &mut Analysis) {
        for at in 0..MAX_EXECUTIONS {
            let Some(execution) = analysis.executes.get(at) else { return };
            let Some(statement) = self.protocol.statements.get(&execution.name) else { continue };
            let inner = statement.analysis(self.catalog);
            analysis.effects.merge(&inner.effects);
            for param in &inner.setting_params {
                let value = execution.arguments.get(param.parameter.wrapping_sub(1));
                analysis.effects.set_by_parameter(value.and_then(Option::as_deref), param.scope);
            }
            for value in execution.arguments.iter().flatten() {
                Analyzer::argument(self.catalog, value, &mut analysis.effects);
            }
            let room = MAX_EXECUTIONS.saturating_sub(analysis.executes.len());
            analysis.executes.extend(inner.executes.iter().take(room).cloned());
        }
    }

    /// Prepares the aliases that a statement needs. `bound` names the statement that a Bind is
    /// about to run. With `may_sync`, the client has no batch open, so each alias gets its own Sync
    /// and one that fails to parse is left out.
    pub(super) fn put_aliases(&mut self, analysis: &Analysis, bound: &[u8], may_sync: bool) {
        let mut names: Vec<_> =
            analysis.executes.iter().map(|execution| execution.name.clone()).collect();
        if analysis.may_see_statements() {
            self.backend.evict_all();
            self.close_stale();
            names.extend((!bound.is_empty()).then(|| bound.to_vec()));
        }
        if analysis.effects.lists_statements {
            names = self.protocol.statements.names();
        }
        for name in names {
            let Some(statement) = self.protocol.statements.get(&name) else { continue };
            let body = statement.body.clone();
            self.close_statement(&name);
            put(self.out, tag::PARSE, &[&name, &[0], &body]);
            if may_sync {
                put(self.out, tag::SYNC, &[]);
                self.protocol.turn.expected.extend([Expect::Alias, Expect::InternalSync]);
            } else {
                self.expect(Expect::Internal(None));
            }
            self.backend.stale.push(name);
        }
    }
}
