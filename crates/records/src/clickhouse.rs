//! ClickHouse, over its HTTP interface. A batch goes as one Parquet file with a token of its own,
//! by which the server knows it again, so it can be sent until it is acknowledged.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use farspan_http::fetch::FetchClient;
use farspan_model::CaFile;
use http::{HeaderValue, Request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;

use crate::proto::query::{QueryResult, RecordQuery, sql};
use crate::store::ExportBatch;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RESPONSE: usize = 256 << 20;

#[derive(Clone)]
pub struct ClickHouse {
    url: String,
    database: String,
    /// The user and the password.
    auth_headers: Vec<(&'static str, HeaderValue)>,
    client: FetchClient,
}

impl ClickHouse {
    /// `database` needs no quoting.
    pub fn new(
        url: &str,
        database: &str,
        user: Option<&str>,
        secret: Option<&str>,
        ca: Option<&CaFile>,
    ) -> Result<Self> {
        let given = [
            ("x-clickhouse-user", user.or(secret.map(|_| "default"))),
            ("x-clickhouse-key", secret),
        ]
        .into_iter();
        let login = given
            .filter_map(|(name, value)| Some(value?.parse().ok().map(|value| (name, value))))
            .collect::<Option<_>>();
        let client =
            if url.starts_with("https:") { FetchClient::https(ca)? } else { FetchClient::PLAIN };
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            database: database.into(),
            auth_headers: login.context("its user or secret has a control character")?,
            client,
        })
    }

    /// Logs in, with a statement that needs no grant.
    pub async fn ping(&self) -> Result<()> {
        let reply = self.post("", "SELECT 1 FORMAT TabSeparated".into()).await?;
        ensure!(reply == "1\n", self.bad_response());
        Ok(())
    }

    /// From the records of every node that exports there.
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
        match self.post(&settings, parquet.clone()).await {
            Err(error)
                if ["UNKNOWN_TABLE", "UNKNOWN_DATABASE"]
                    .iter()
                    .any(|code| format!("{error:#}").contains(code)) =>
            {
                if format!("{error:#}").contains("UNKNOWN_DATABASE") {
                    self.post(
                        "",
                        format!("CREATE DATABASE IF NOT EXISTS `{}`", self.database).into(),
                    )
                    .await?;
                }
                self.post("", sql::create_table(&self.table()).into()).await?;
                self.post(&settings, parquet.clone()).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    fn table(&self) -> String {
        format!("`{}`.flows", self.database)
    }

    fn bad_response(&self) -> String {
        format!("{} did not answer as ClickHouse does", self.url)
    }

    async fn post(&self, settings: &str, body: Bytes) -> Result<Bytes> {
        let post = async {
            let request = self.auth_headers.iter().fold(
                Request::post(format!("{}/?{settings}", self.url)),
                |request, (name, value)| request.header(*name, value),
            );
            let reply =
                timeout(REQUEST_TIMEOUT, self.client.fetch(request.body(body)?, MAX_RESPONSE))
                    .await
                    .ok()
                    .context("no answer within a minute")??;
            if !reply.status().is_success() {
                let words = String::from_utf8_lossy(&reply.body()[..reply.body().len().min(1000)]);
                bail!("{}: {}", reply.status(), farspan_model::printable(words.trim()));
            }
            Ok(reply.into_body())
        };
        post.await.with_context(|| format!("ClickHouse at {}", self.url))
    }
}
