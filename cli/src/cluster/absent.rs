//! What stands in for the cluster in a build without it.

use std::path::PathBuf;

use oncely_engine::{Store, Submission};
use serde_json::Value;

use crate::args::RunFlags;
use crate::config::Home;
use crate::server::HostFlags;
use crate::{Error, Result};

fn absent<T>() -> Result<T> {
    Err(Error::Usage("this build has no cluster; install Oncely with `--features cluster`".into()))
}

pub(crate) async fn work(_: Home, _: HostFlags) -> Result<()> {
    absent()
}

pub(crate) async fn run(_: Home, _: &str, _: Option<Submission>, _: &RunFlags) -> Result<()> {
    absent()
}

pub(crate) async fn order(_: &str, _: Value) -> Result<()> {
    absent()
}

pub(crate) fn stores() -> Result<Vec<PathBuf>> {
    absent()
}

pub(crate) fn read(_: &str) -> Result<Store> {
    absent()
}
