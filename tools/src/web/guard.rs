//! Keeping the web tools from addresses that are not on the public internet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use reqwest::{Client, Url};

use crate::{BoxFuture, ToolError, net};

/// Gives the addresses of a host.
pub type Resolver = Arc<dyn Fn(String) -> BoxFuture<'static, std::io::Result<Vec<IpAddr>>> + Send + Sync>;

pub(super) fn system_resolver() -> Resolver {
    Arc::new(|host| {
        Box::pin(async move { Ok(tokio::net::lookup_host((&*host, 0)).await?.map(|address| address.ip()).collect()) })
    })
}

/// Whether `hosts` has this URL's `HOST` or `HOST:PORT`.
pub(super) fn is_listed(hosts: &[String], url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let names = [host.into(), format!("{host}:{}", url.port_or_known_default().unwrap_or(0))];
    hosts.iter().any(|listed| names.iter().any(|name: &String| name.eq_ignore_ascii_case(listed.trim())))
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let reserved =
                matches!(v4.octets(), [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]);
            !(reserved || v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_documentation())
        }
        // NAT64 and 6to4 carry an IPv4 address.
        IpAddr::V6(v6) => match v6.segments() {
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2001, 0 | 0xdb8, ..] => false,
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

/// A client that connects only to the addresses that were checked, so that a second lookup cannot give others.
pub(super) async fn client_for(url: &Url, allowed: &[String], resolve: &Resolver) -> Result<Client, ToolError> {
    let host = url
        .host_str()
        .filter(|_| matches!(url.scheme(), "http" | "https"))
        .ok_or("the URL must start with http:// or https://")?;
    let addresses = match host.trim_matches(['[', ']']).parse() {
        Ok(address) => vec![address],
        Err(_) => resolve(host.into()).await.map_err(|error| format!("cannot find {host}: {error}"))?,
    };
    if !addresses.iter().copied().all(is_public) && !is_listed(allowed, url) {
        return Err(format!(
            "{host} is a private or local address. Only the user can allow it, in the setting web.allowPrivate"
        )
        .into());
    }
    let pinned: Vec<_> = addresses.into_iter().map(|address| SocketAddr::new(address, 0)).collect();
    Ok(net::client([url.as_str()])?.resolve_to_addrs(host, &pinned).build()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_spelling_of_a_private_address_gets_a_client() {
        let both = || vec![[8, 8, 8, 8].into(), [10, 0, 0, 1].into()];
        let resolve: Resolver = Arc::new(move |host| {
            Box::pin(async move { Ok(if host == "mixed.test" { both() } else { both()[..1].into() }) })
        });
        let private = [
            "127.1",
            "0x7f000001",
            "0",
            "192.168.0.1",
            "169.254.0.1",
            "100.64.0.1",
            "[::1]",
            "[::ffff:10.0.0.1]",
            "[fd00::1]",
            "[64:ff9b::a00:1]",
            "mixed.test",
        ];
        for (host, public) in
            private.map(|host| (host, false)).into_iter().chain([("public.test", true), ("[2606:4700::1]", true)])
        {
            assert_eq!(
                client_for(&format!("http://{host}/").parse().unwrap(), &[], &resolve).await.is_ok(),
                public,
                "{host}"
            );
        }
    }
}
