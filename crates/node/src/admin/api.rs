//! `/api`, which the dashboard reads. Its routes and their JSON are public.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use clap::Parser;
use farspan_http::Body;
use farspan_records::proto::filter::FilterError;
use futures_util::stream::unfold;
use http::{Response, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::reply;
use crate::node::NodePhase;
use crate::query_params::QueryParams;
use crate::tail;
use crate::tail::TailParams;
use crate::worker::Worker;

/// Further queries wait for one of these.
static QUERY_SLOTS: Semaphore = Semaphore::const_new(4);
/// A query's default time limit, which lets a page of them load in about a second.
const DEFAULT_WITHIN: &str = "--within=400ms";
/// A quiet tail sends a blank line this often, to show that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub(super) async fn handle(worker: &Arc<Worker>, uri: &Uri) -> Response<Body> {
    let mesh = worker.node.mesh();
    let outcome = match uri.path() {
        "/api/status" => success(&worker.status().await),
        "/api/mesh" => {
            success(&json!({ "node": mesh.name(), "nodes": mesh.nodes(), "links": mesh.links() }))
        }
        "/api/shield" => {
            let shield = &worker.node.shield;
            success(&json!({ "status": shield.status(), "rules": shield.rules() }))
        }
        "/api/query" => query(worker, flags(uri)).await,
        "/api/tail" => parse(flags(uri)).and_then(|params| stream_tail(worker, &params)),
        _ => Ok(failure(
            StatusCode::NOT_FOUND,
            "there are /, /metrics, /ready, /live, and under /api status, mesh, shield, query and tail",
        )),
    };
    outcome.unwrap_or_else(|error| match error.downcast_ref::<FilterError>() {
        Some(FilterError { error, column, .. }) => json_reply(
            StatusCode::BAD_REQUEST,
            json!({ "error": error.to_string(), "column": column }).to_string(),
        ),
        None => failure(StatusCode::BAD_REQUEST, &format!("{error:#}")),
    })
}

pub(super) fn failure(status: StatusCode, why: &str) -> Response<Body> {
    json_reply(status, json!({ "error": why }).to_string())
}

async fn query(worker: &Worker, mut flags: Vec<String>) -> Result<Response<Body>> {
    let time_limits = ["--within", "--exact", "--fleet"];
    if !flags.iter().any(|flag| time_limits.iter().any(|name| flag.starts_with(name))) {
        flags.push(DEFAULT_WITHIN.into());
    }
    let params: QueryParams = parse(flags)?;
    let query = params.compile()?;
    let slot = QUERY_SLOTS.acquire().await?;
    let answer = match (params.fleet, worker.recorder.clickhouse(), worker.recorder.store()) {
        (true, Some(clickhouse), _) => clickhouse.query(&query).await,
        (true, None, _) => {
            return Ok(failure(StatusCode::CONFLICT, "[records] names no `clickhouse`"));
        }
        (false, _, None) => {
            return Ok(failure(StatusCode::CONFLICT, "this node stores no records"));
        }
        (false, _, Some(store)) => {
            let unwritten = worker.recorder.flush().await;
            // The slot is held until the work ends, even if the client leaves.
            let answer = tokio::task::spawn_blocking(move || (store.query(&query), slot).0);
            answer.await?.map(|mut answer| {
                answer.warnings.extend(unwritten);
                answer
            })
        }
    };
    answer.map_or_else(
        |error| Ok(failure(StatusCode::INTERNAL_SERVER_ERROR, &format!("{error:#}"))),
        |answer| success(&answer),
    )
}

/// The stream ends when this worker has a successor, which the client should then ask.
fn stream_tail(worker: &Arc<Worker>, params: &TailParams) -> Result<Response<Body>> {
    let lines = unfold(
        (tail::follow(worker, params)?, worker.node.phase.subscribe()),
        async |(mut lines, phase)| {
            let line = timeout(HEARTBEAT, lines.recv()).await.unwrap_or(Some(String::new()));
            let line = line.filter(|_| *phase.borrow() != NodePhase::Retired)?;
            Some((Bytes::from(line + "\n"), (lines, phase)))
        },
    );
    Ok(reply(StatusCode::OK, "application/x-ndjson", "")
        .map(|_| Body::from_chunks(Box::pin(lines))))
}

/// Returns the parameters of `uri`, as the flags that they stand for.
fn flags(uri: &Uri) -> Vec<String> {
    let query = uri.query().unwrap_or_default().replace('+', " ");
    let params = query.split('&').filter(|param| !param.is_empty());
    params.map(|param| format!("--{}", percent_decode_str(param).decode_utf8_lossy())).collect()
}

/// Parses `flags` as the command line does. An error names the parameter without its dashes.
fn parse<T: Parser>(flags: Vec<String>) -> Result<T> {
    T::try_parse_from([String::new()].into_iter().chain(flags)).map_err(|error| {
        let message = error.to_string();
        let summary = message.lines().next().unwrap_or_default();
        anyhow!(summary.trim_start_matches("error: ").replace("'--", "'"))
    })
}

fn success(value: &impl serde::Serialize) -> Result<Response<Body>> {
    Ok(json_reply(StatusCode::OK, serde_json::to_string(value).context("cannot write the answer")?))
}

fn json_reply(status: StatusCode, body: String) -> Response<Body> {
    reply(status, "application/json", body + "\n")
}
