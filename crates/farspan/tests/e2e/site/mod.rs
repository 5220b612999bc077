//! `[[site]]`: HTTP routes, files and modules.

mod changes;
mod clients;
mod files;
mod idle_clients;
mod logins;
mod modules;
mod names;
mod origins;
mod routes;
mod wire;
