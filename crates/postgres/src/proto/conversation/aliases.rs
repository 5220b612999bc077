//! On a backend, statements have the pool's names, and clients share them. SQL that lists or runs
//! prepared statements must see the client's alone, under the client's names. So these are prepared
//! under those names just before such SQL, and closed before the next statement.

use super::Expect;
use super::forward::QuerySender;
use crate::proto::Analysis;
use crate::proto::classify::Analyzer;
use crate::proto::wire::put;

/// How many EXECUTEs are followed for one statement, counting those inside the statements that they run.
const MAX_EXECUTIONS: usize = 2048;

impl QuerySender<'_> {
    /// Adds to `verdict` what the statements do that it runs by EXECUTE.
    pub(super) fn follow_executions(&mut self, verdict: &mut Analysis) {
        for at in 0..MAX_EXECUTIONS {
            let Some(execution) = verdict.executes.get(at) else { return };
            let Some(statement) = self.protocol.statements.get(&execution.name) else { continue };
            let inner = statement.analysis(self.catalog);
            verdict.effects.merge(&inner.effects);
            for naming in &inner.setting_params {
                let value = execution.arguments.get(naming.parameter.wrapping_sub(1));
                verdict.effects.set_by_parameter(value.and_then(Option::as_deref), naming.scope);
            }
            for value in execution.arguments.iter().flatten() {
                Analyzer::argument(self.catalog, value, &mut verdict.effects);
            }
            let room = MAX_EXECUTIONS.saturating_sub(verdict.executes.len());
            verdict.executes.extend(inner.executes.iter().take(room).cloned());
        }
    }

    /// `bound` names the statement that a Bind is about to run. With `may_sync`, the client has no
    /// batch open, and a statement that fails to parse is left out.
    pub(super) fn put_aliases(&mut self, verdict: &Analysis, bound: &[u8], may_sync: bool) {
        let mut names: Vec<_> = verdict.executes.iter().map(|it| it.name.clone()).collect();
        if verdict.may_see_statements() {
            self.backend.evict_all();
            self.close_stale();
            names.extend((!bound.is_empty()).then(|| bound.to_vec()));
        }
        if verdict.effects.lists_statements {
            names = self.protocol.statements.names();
        }
        for name in names {
            let Some(statement) = self.protocol.statements.get(&name) else { continue };
            let body = statement.body.clone();
            self.close_statement(&name);
            put(self.out, b'P', &[&name, &[0], &body]);
            if may_sync {
                put(self.out, b'S', &[]);
                self.protocol.turn.expected.extend([Expect::Alias, Expect::InternalSync]);
            } else {
                self.expect(Expect::Internal(None));
            }
            self.backend.stale.push(name);
        }
    }
}
