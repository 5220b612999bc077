//! A client of ClickHouse's HTTP interface. A batch is sent as one Parquet file with a
//! deduplication token, so it can safely be sent again until it is acknowledged.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use farspan_http::client::NodeClient;
use farspan_model::CaFile;
use http::{HeaderMap, Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;

use crate::proto::query::{QueryResult, RecordQuery, sql};
use crate::store::ExportBatch;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RESPONSE: usize = 256 << 20;
/// How much of an error's text is kept.
const MAX_ERROR_TEXT: usize = 1000;
/// Codes from ClickHouse's `ErrorCodes.cpp`.
const UNKNOWN_TABLE: u32 = 60;
const UNKNOWN_DATABASE: u32 = 81;

#[derive(Clone)]
pub struct ClickHouse {
    url: String,
    database: String,
    /// The user and the password.
    auth_headers: HeaderMap,
    client: NodeClient,
}

/// An error that the server has answered with.
#[derive(Debug)]
struct ServerError {
    status: StatusCode,
    code: Option<u32>,
    text: String,
}

impl ClickHouse {
    /// `database` must be a name that needs no quoting.
    pub fn new(
        url: &str,
        database: &str,
        user: Option<&str>,
        secret: Option<&str>,
        ca: Option<&CaFile>,
    ) -> Result<Self> {
        let user = user.or(secret.map(|_| "default"));
        let mut auth_headers = HeaderMap::new();
        for (name, value) in [("x-clickhouse-user", user), ("x-clickhouse-key", secret)] {
            if let Some(value) = value {
                let value =
                    value.parse().ok().context("its user or secret has a control character")?;
                auth_headers.insert(name, value);
            }
        }
        let client = if url.starts_with("https:") {
            NodeClient::https(ca, None)?
        } else {
            NodeClient::http()
        };
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            database: database.into(),
            auth_headers,
            client,
        })
    }

    /// Logs in, with a statement that needs no grant.
    pub async fn ping(&self) -> Result<()> {
        let reply = self.post("", "SELECT 1 FORMAT TabSeparated".into()).await?;
        ensure!(reply == "1\n", self.bad_response());
        Ok(())
    }

    /// Runs a query over the records of every node that exports to this database.
    pub async fn query(&self, query: &RecordQuery) -> Result<QueryResult> {
        let select = sql::select(query, &self.table()) + " FORMAT JSONCompactEachRow";
        let reply = self
            .post("output_format_json_quote_64bit_integers=0&wait_end_of_query=1", select.into())
            .await?;
        let rows =
            serde_json::Deserializer::from_slice(&reply).into_iter().collect::<Result<_, _>>();
        rows.ok()
            .and_then(|rows| sql::parse_result(query, rows))
            .with_context(|| self.bad_response())
    }

    /// The schema is made only when it is missing, so a user who may only insert is enough after that.
    pub(crate) async fn insert(&self, ExportBatch { parquet, token }: &ExportBatch) -> Result<()> {
        let statement = format!("INSERT INTO {} FORMAT Parquet", self.table());
        let settings = format!(
            "insert_deduplication_token={token:032x}&async_insert=0&query={}",
            utf8_percent_encode(&statement, NON_ALPHANUMERIC)
        );
        let Err(error) = self.post(&settings, parquet.clone()).await else { return Ok(()) };
        match error.downcast_ref::<ServerError>().and_then(|error| error.code) {
            Some(UNKNOWN_DATABASE) => {
                let create = format!("CREATE DATABASE IF NOT EXISTS `{}`", self.database);
                self.post("", create.into()).await?;
            }
            Some(UNKNOWN_TABLE) => {}
            _ => return Err(error),
        }
        self.post("", sql::create_table(&self.table()).into()).await?;
        self.post(&settings, parquet.clone()).await.map(drop)
    }

    fn table(&self) -> String {
        format!("`{}`.flows", self.database)
    }

    fn bad_response(&self) -> String {
        format!("{} did not answer as ClickHouse does", self.url)
    }

    async fn post(&self, settings: &str, body: Bytes) -> Result<Bytes> {
        let post = async {
            let mut request = Request::post(format!("{}/?{settings}", self.url)).body(body)?;
            *request.headers_mut() = self.auth_headers.clone();
            let response = timeout(REQUEST_TIMEOUT, self.client.fetch(request, MAX_RESPONSE)).await;
            let (head, body) = response.ok().context("no answer within a minute")??.into_parts();
            if head.status.is_success() {
                return anyhow::Ok(body);
            }
            let code = head.headers.get("x-clickhouse-exception-code");
            let code = code.and_then(|code| code.to_str().ok()?.parse().ok());
            let text = String::from_utf8_lossy(&body[..body.len().min(MAX_ERROR_TEXT)]);
            Err(ServerError {
                status: head.status,
                code,
                text: farspan_model::printable(text.trim()),
            }
            .into())
        };
        post.await.with_context(|| format!("ClickHouse at {}", self.url))
    }
}

impl std::fmt::Display for ServerError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.status, self.text)
    }
}

impl std::error::Error for ServerError {}
