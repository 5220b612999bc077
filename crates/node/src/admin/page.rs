//! The files of the dashboard, which are part of the binary.

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../../dashboard/page/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "chart.js",
    "dom.js",
    "close-reasons.js",
    "flows.js",
    "format.js",
    "graph.js",
    "history.js",
    "index.html",
    "live.js",
    "main.js",
    "mesh.js",
    "postgres.js",
    "rates.js",
    "requests.js",
    "schedule.js",
    "search.js",
    "services.js",
    "shield.js",
    "storage.js",
    "style.css",
    "tail.js",
    "theme.js",
    "token.js",
    "widgets.js"
];

/// Returns the media type and the content of the file at `path`.
pub(super) fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let wanted =
        Some(path.strip_prefix('/')?).filter(|name| !name.is_empty()).unwrap_or("index.html");
    let (name, content) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    Some((media_type, content))
}
