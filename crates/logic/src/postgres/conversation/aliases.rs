//! On a backend, statements have the pool's names, and clients share them. SQL that lists or runs
//! prepared statements must see the client's alone, under the client's names. So these are prepared
//! under those names just before such SQL, and closed before the next statement.

use farspan_wire::postgres::put;

use super::Expect;
use super::forward::Forward;
use crate::postgres::Verdict;

impl Forward<'_> {
    /// With `may_sync`, the client has no batch open, and a statement that fails to parse is left out.
    pub(super) fn put_aliases(&mut self, verdict: &Verdict, may_sync: bool) {
        let names = if verdict.effects.lists_statements {
            self.mirror.retire_all();
            self.close_stale();
            self.own.statements.names()
        } else {
            verdict.executes.clone()
        };
        for name in names {
            let Some(statement) = self.own.statements.get(&name) else { continue };
            let body = statement.body.clone();
            if verdict.executes.contains(&name) {
                self.own.turn.effects.add(&statement.verdict(self.catalog).effects);
            }
            self.close_own(&name);
            put(self.out, b'P', &[&name, &[0], &body]);
            if may_sync {
                put(self.out, b'S', &[]);
                self.own.turn.expected.extend([Expect::Alias, Expect::OwnSync]);
            } else {
                self.expect(Expect::Own(None));
            }
            self.mirror.stale.push(name);
        }
    }
}
