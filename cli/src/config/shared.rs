//! What all the sessions of one process have in common.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use oncely_engine::http::{Connections, Endpoint};

#[derive(Default)]
pub(crate) struct Shared {
    /// The most requests that one provider has under way.
    pub max_requests: Option<usize>,
    /// The process's own credentials, with their names.
    pub secrets: Vec<(&'static str, String)>,
    /// Whether this is one of several workers, any of which may take a session over from another that still lives.
    pub has_rivals: bool,
    connections: Mutex<HashMap<[Option<String>; 3], Connections>>,
    said: Mutex<HashSet<String>>,
}

impl Shared {
    pub(crate) fn of_host(max_requests: usize, secrets: Vec<(&'static str, String)>, has_rivals: bool) -> Self {
        Self { max_requests: Some(max_requests), secrets, has_rivals, ..Self::default() }
    }

    pub(crate) fn connections_to(&self, Endpoint { info, base_url, proxy, .. }: &Endpoint) -> Connections {
        let host = [Some(info.id.provider.clone()), Some(base_url.clone()), proxy.clone()];
        let new = || self.max_requests.map(Connections::at_most).unwrap_or_default();
        self.connections.lock().unwrap().entry(host).or_insert_with(new).clone()
    }

    pub(crate) fn is_first_time(&self, warning: &str) -> bool {
        self.said.lock().unwrap().insert(warning.into())
    }
}
