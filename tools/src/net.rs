//! The HTTP client that everything starts from.

use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder};

use crate::ToolError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Makes rustls use ring.
pub fn choose_cryptography() {
    // An error means that the host program has chosen a provider already, which is how to get post-quantum key
    // exchange. ring lacks that, but builds without cmake and adds far less to the binary.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider().install_default().ok();
}

/// A client for `addresses` that never retries or follows a redirect, either of which could repeat an effect or take a
/// key to another host. It finds proxies and certificates as curl does.
pub fn client<'a>(addresses: impl IntoIterator<Item = &'a str>) -> Result<ClientBuilder, ToolError> {
    choose_cryptography();
    let mut builder = Client::builder()
        .user_agent(concat!("oncely/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none());
    let proxies =
        ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"].into_iter().filter_map(|name| std::env::var(name).ok());
    if !proxies
        .chain(addresses.into_iter().map(String::from))
        .any(|address| address.to_ascii_lowercase().starts_with("https"))
    {
        // Loading the system's roots would take longer than the rest of start-up.
        return Ok(builder.tls_certs_only([]));
    }
    if let Some(path) = std::env::var_os("SSL_CERT_FILE").filter(|path| !path.is_empty()) {
        std::fs::metadata(&path).map_err(|error| format!("SSL_CERT_FILE={}: {error}", path.display()))?;
    }
    for variable in ["CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"] {
        let bundle = std::env::var_os(variable).filter(|path| !path.is_empty());
        if let Some(path) = bundle.filter(|path| Some(path) != std::env::var_os("SSL_CERT_FILE").as_ref()) {
            let pem = std::fs::read(&path).map_err(|error| format!("{variable}={}: {error}", path.display()))?;
            builder = builder.tls_certs_merge(Certificate::from_pem_bundle(&pem)?);
        }
    }
    Ok(builder)
}

/// An error with its causes, which is where reqwest keeps what happened.
pub fn explain(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The IP address that a URL's host spells out, if it does.
pub fn address(host: &str) -> Option<std::net::IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Whether a URL's host is this machine.
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || address(host).is_some_and(|address| address.is_loopback())
}
