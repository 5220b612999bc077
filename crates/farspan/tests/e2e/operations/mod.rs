//! Running a node: commands, reloads, upgrades, limits, confinement and packages.

mod admin;
mod architecture;
mod backup;
mod clock;
mod commands;
mod confinement;
mod doctor;
mod exhaustion;
mod fairness;
mod kernels;
mod ownership;
mod packages;
mod reload;
mod stopping;
mod stored_formats;
mod supervisor;
mod unchanged_services;
mod upgrade;
