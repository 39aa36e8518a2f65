//! Signing in to a server with OAuth.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rmcp::service::{ClientInitializeError, ServiceError};
use rmcp::transport::auth::{
    AuthClient, AuthError, AuthorizationManager, AuthorizationMetadata, AuthorizationRequest, AuthorizationSession,
    CredentialStore, OAuthClientConfig,
};
use rmcp::transport::streamable_http_client::StreamableHttpError;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::grants::Grant;
use super::tokens::TokenFile;
use crate::{Secrets, ToolError, net};

const SIGN_IN_PATIENCE: Duration = Duration::from_secs(300);
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);

/// How to get tokens for a server. With no client given, one is registered.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct OAuth {
    /// A client that is already registered.
    pub client_id: Option<String>,
    /// Its secret.
    pub client_secret: Option<String>,
    /// The address of a document that describes the client, for servers that take that in place of registration.
    pub client_metadata_url: Option<String>,
    /// The scopes to ask for, parted by spaces. By default the server says.
    pub scope: String,
    /// The loopback port that the browser is sent back to. 0 is any free one.
    pub callback_port: u16,
    /// A way in that needs no person.
    pub grant: Option<Grant>,
    /// Where the tokens are kept.
    #[serde(skip)]
    pub file: PathBuf,
    /// The command that opens the sign-in page. Without one, nobody is there to sign in.
    #[serde(skip)]
    pub browser: Option<String>,
}

impl OAuth {
    /// Adds the credentials that are configured or stored for the server `name`.
    pub fn add_secrets(&self, name: &str, secrets: &mut Secrets) {
        let configured = self.client_secret.iter().cloned().chain(self.grant.as_ref().and_then(Grant::secret));
        let real =
            configured.chain(TokenFile(self.file.clone()).secrets()).filter(|secret| Secrets::looks_real(secret));
        real.for_each(|secret| secrets.add(&format!("{name}-oauth"), &secret));
    }
}

/// An HTTP client that carries a server's token, and can get a new one.
pub(super) struct Authority {
    pub client: AuthClient<reqwest::Client>,
    url: String,
    settings: OAuth,
}

/// The `WWW-Authenticate` of a 401 or 403, with which the server refused a request unread.
pub(super) fn challenge(error: &ToolError) -> Option<&str> {
    match error.downcast_ref() {
        Some(ServiceError::TransportSend(sent)) => {
            sent.error.downcast_ref::<StreamableHttpError<reqwest::Error>>()?.auth_challenge()
        }
        _ => error.downcast_ref::<ClientInitializeError>()?.auth_challenge(),
    }
}

impl Authority {
    pub(super) async fn new(url: &str, settings: &OAuth) -> Result<Self, ToolError> {
        let http = net::client([url])?.build()?;
        let manager = Self::manager(url, settings).await?;
        Ok(Self { client: AuthClient::new(http, manager), url: url.into(), settings: settings.clone() })
    }

    async fn manager(url: &str, settings: &OAuth) -> Result<AuthorizationManager, ToolError> {
        let (mut manager, file) = (AuthorizationManager::new(url).await?, TokenFile(settings.file.clone()));
        manager.set_credential_store(file.clone());
        if file.load().await?.is_some() {
            discover(&mut manager, url, None).await?;
        }
        if manager.initialize_from_store().await?
            && let Some(secret) = settings.client_secret.clone().or(file.client_secret())
        {
            let (id, _) = manager.get_credentials().await?;
            manager.configure_client(OAuthClientConfig::new(id, url).with_client_secret(secret))?;
        }
        Ok(manager)
    }

    pub(super) async fn sign_in(&self, challenge: &str) -> Result<(), ToolError> {
        let (mut current, file) = (self.client.auth_manager.lock().await, TokenFile(self.settings.file.clone()));
        let mut manager = AuthorizationManager::new(&self.url).await?;
        manager.set_credential_store(file.clone());
        let metadata = discover(&mut manager, &self.url, Some(challenge)).await?;
        let mut scopes: Vec<_> = self.settings.scope.split_whitespace().map(String::from).collect();
        if scopes.is_empty() || challenge.contains("insufficient_scope") {
            scopes.extend(manager.select_initial_scopes(&[]).await);
        }
        // A wider grant keeps what the last one had.
        scopes.extend(file.load().await?.into_iter().flat_map(|stored| stored.granted_scopes));
        scopes.sort();
        scopes.dedup();
        match &self.settings.grant {
            Some(grant) => file.save(grant.redeem(&self.settings, &metadata, &self.url, scopes).await?).await?,
            None => self.ask_person(manager, scopes, &file).await?,
        }
        *current = Self::manager(&self.url, &self.settings).await?;
        Ok(())
    }

    async fn ask_person(
        &self,
        mut manager: AuthorizationManager,
        scopes: Vec<String>,
        file: &TokenFile,
    ) -> Result<(), ToolError> {
        let OAuth { client_id, client_secret, client_metadata_url, callback_port, browser, .. } = self.settings.clone();
        let browser = browser.ok_or("it needs you to sign in; run Oncely once from a terminal")?;
        let listener = TcpListener::bind(("127.0.0.1", callback_port)).await?;
        let origin = format!("http://{}", listener.local_addr()?);
        let mut request = AuthorizationRequest::new(format!("{origin}/callback")).with_client_name("Oncely");
        (request.client_id, request.client_secret, request.client_metadata_url) =
            (client_id, client_secret, client_metadata_url);
        if request.client_id.is_none() && request.client_metadata_url.is_none() {
            // Registered here, since rmcp would forget the secret that a later refresh needs.
            let wanted: Vec<_> = scopes.iter().map(String::as_str).collect();
            let client = manager.register_client("Oncely", &request.redirect_uri, &wanted).await?;
            file.keep_client_secret(client.client_secret.clone())?;
            (request.client_id, request.client_secret) = (Some(client.client_id), client.client_secret);
        }
        let request = request.with_scopes(scopes).with_initial_scope_selection();
        let session = AuthorizationSession::new(manager, request).await.map_err(|(_, error)| error)?;
        let page = session.get_authorization_url();
        if !page.starts_with("http") {
            return Err("its sign-in page is not a web address".into());
        }
        let mut opener = Command::new("sh");
        opener.args(["-c", &format!("{browser} \"$1\""), "sh", page]).stdin(Stdio::null()).stdout(Stdio::null());
        let mut opener = opener.spawn()?;
        std::thread::spawn(move || opener.wait());
        let back = tokio::time::timeout(SIGN_IN_PATIENCE, callback(&listener)).await;
        let path = back.map_err(|_| "nobody signed in within five minutes")??;
        session.handle_callback_url(&format!("{origin}{path}")).await?;
        Ok(())
    }
}

async fn discover(
    manager: &mut AuthorizationManager,
    url: &str,
    challenge: Option<&str>,
) -> Result<AuthorizationMetadata, ToolError> {
    let server = reqwest::Url::parse(url)?;
    let is_own = |issuer: &String| reqwest::Url::parse(issuer).is_ok_and(|issuer| issuer.origin() == server.origin());
    let metadata: AuthorizationMetadata = match manager.resolve_metadata_from_challenge(challenge).await {
        // Protocol 2025-03-26 puts the document at the server's root, wherever on that server the issuer is.
        Err(AuthError::AuthorizationServerMismatch { expected_issuer, received_issuer })
            if is_own(&expected_issuer) && is_own(&received_issuer) =>
        {
            let request = net::client([url])?.build()?.get(server.join("/.well-known/oauth-authorization-server")?);
            serde_json::from_slice(&request.timeout(SIGN_IN_PATIENCE).send().await?.bytes().await?)?
        }
        resolved => resolved?.metadata,
    };
    manager.set_metadata(metadata.clone());
    Ok(metadata)
}

/// The path and query that the browser comes back with.
async fn callback(listener: &TcpListener) -> std::io::Result<String> {
    const PAGE: &[u8] =
        b"HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: 20\r\n\r\nGo back to Oncely.\r\n";
    loop {
        let ((mut browser, _), mut line) = (listener.accept().await?, String::new());
        // Browsers open connections that they never use.
        let mut request = BufReader::new((&mut browser).take(1 << 16));
        tokio::time::timeout(REQUEST_PATIENCE, request.read_line(&mut line)).await.ok();
        if let Some(path) = line.split(' ').nth(1).filter(|path| path.starts_with("/callback?")) {
            browser.write_all(PAGE).await.ok();
            return Ok(path.into());
        }
    }
}
