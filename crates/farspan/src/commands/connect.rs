//! `farspan connect`. It exits 0 once the target has finished, and 1 if the flow was cut.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context as _, Result};
use farspan_node::config::Config;
use farspan_node::control;
use farspan_node::control::ControlRequest;
use farspan_node::membership::Membership;
use farspan_node::node::Node;

use super::CommandContext;
use crate::cli::{ConnectArgs, OnDemandArgs};

pub async fn run(context: &CommandContext, ConnectArgs { target }: &ConnectArgs) -> Result<()> {
    if target.exit().is_none() {
        let mut config = Config::default();
        config.node.threads = 1;
        let (node, _) = Node::start_minimal(&config, Membership::standalone(&config)).await?;
        let (socket, node_side) = UnixStream::pair()?;
        return pipe_stdio(socket, node.connect(node_side, target.clone())).await;
    }
    let through_node = async {
        let mut node = context.connect().await?;
        let request = ControlRequest::Connect { target: target.to_string() };
        let socket = control::call_for_socket(&mut node, &request).await?;
        pipe_stdio(socket, control::final_reply(&mut node)).await
    };
    context.with_node(OnDemandArgs { threads: Some(1), mesh_only: false }, through_node).await
}

/// Threads do the copying, since standard input may be a file or a terminal, which cannot be polled.
async fn pipe_stdio(socket: UnixStream, outcome: impl Future<Output = Result<()>>) -> Result<()> {
    socket.set_nonblocking(false)?;
    let to = socket.try_clone()?;
    let from = socket;
    std::thread::spawn(move || copy(io::stdin(), &to).and_then(|()| to.shutdown(Shutdown::Write)));
    let (report, printed) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let outcome = copy(&from, io::stdout());
        // The target has finished, and whoever runs this may wait for that before closing the input.
        let _ = from.shutdown(Shutdown::Both);
        let _ = report.send(outcome);
    });
    let (outcome, printed) = tokio::join!(outcome, printed);
    outcome.and(printed?.context("cannot pass on what the target sent"))
}

/// Unlike `io::copy`, this flushes after each read, since standard output is line-buffered.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..count])?;
        to.flush()?;
    }
    Ok(())
}
