//! `farspan connect`. It exits 0 once the target has finished, and 1 if the flow was cut.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context as _, Result};
use farspan_config::Plan;

use super::Context;
use crate::cli::{Connect, OnDemand};
use crate::control::{self, Request};
use crate::node::Node;

pub async fn run(context: &Context, Connect { target }: &Connect) -> Result<()> {
    if target.exit().is_none() {
        let mut plan = Plan::default();
        plan.node.threads = 1;
        let (node, _) = Node::bare(&plan, crate::membership::Membership::alone(&plan)).await?;
        let (own, theirs) = UnixStream::pair()?;
        return converse(own, node.connect(theirs, target.clone())).await;
    }
    let through_node = async {
        let mut node = context.node().await?;
        let own =
            control::ask_for_socket(&mut node, &Request::Connect { target: target.to_string() })
                .await?;
        converse(own, control::outcome(&mut node)).await
    };
    context.with_node(OnDemand { threads: Some(1), mesh_only: false }, through_node).await
}

/// Threads do the copying, since standard input may be a file or a terminal, which cannot be polled.
async fn converse(socket: UnixStream, outcome: impl Future<Output = Result<()>>) -> Result<()> {
    socket.set_nonblocking(false)?;
    let (to, from) = (socket.try_clone()?, socket);
    std::thread::spawn(move || copy(io::stdin(), &to).and_then(|()| to.shutdown(Shutdown::Write)));
    let (report, printed) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let outcome = copy(&from, io::stdout());
        // The target has finished, and whoever runs this may wait for that before closing the input.
        let _ = (from.shutdown(Shutdown::Both), report.send(outcome));
    });
    let (outcome, printed) = tokio::join!(outcome, printed);
    outcome.and(printed?.context("cannot pass on what the target sent"))
}

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..count])?;
        to.flush()?;
    }
    Ok(())
}
