//! The private file that keeps a server's OAuth tokens.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rmcp::transport::auth::{AuthError, CredentialRefreshGuard, CredentialStore, StoredCredentials};
use serde_json::{Value, json};

use crate::sys;

#[derive(Clone)]
pub(super) struct TokenFile(pub PathBuf);

fn failed(error: impl ToString) -> AuthError {
    AuthError::CredentialStoreError(error.to_string())
}

impl TokenFile {
    /// One that cannot be read only costs a sign-in.
    fn read(&self) -> Value {
        let fields = serde_json::from_slice(&fs::read(&self.0).unwrap_or_default());
        Value::Object(fields.unwrap_or_default())
    }

    fn set(&self, field: &str, value: Value) -> io::Result<()> {
        let (mut content, folder) = (self.read(), self.0.parent().unwrap_or(Path::new(".")));
        content[field] = value;
        let staged = format!(".{}-{}", std::process::id(), blake3::hash(content.to_string().as_bytes()));
        let mut file = sys::create_in(folder, &staged)?;
        // The server may already have revoked the refresh token that this replaces.
        file.write_all(content.to_string().as_bytes()).and_then(|()| file.sync_all())?;
        fs::rename(folder.join(staged), &self.0).and_then(|()| File::open(folder)?.sync_all())
    }

    pub(super) fn client_secret(&self) -> Option<String> {
        self.read()["clientSecret"].as_str().map(String::from)
    }

    pub(super) fn keep_client_secret(&self, secret: Option<String>) -> io::Result<()> {
        self.set("clientSecret", secret.into())
    }

    pub(super) fn secrets(&self) -> Vec<String> {
        let content = self.read();
        let tokens = &content["credentials"]["token_response"];
        let all = [&content["clientSecret"], &tokens["access_token"], &tokens["refresh_token"]];
        all.into_iter().filter_map(Value::as_str).map(String::from).collect()
    }
}

#[async_trait::async_trait]
impl CredentialStore for TokenFile {
    async fn load(&self) -> Result<Option<StoredCredentials>, AuthError> {
        Ok(serde_json::from_value(self.read()["credentials"].take()).ok())
    }

    async fn save(&self, credentials: StoredCredentials) -> Result<(), AuthError> {
        self.set("credentials", json!(credentials)).map_err(failed)
    }

    async fn clear(&self) -> Result<(), AuthError> {
        self.set("credentials", Value::Null).map_err(failed)
    }

    /// A refresh token works once, so two processes must not both use it.
    async fn acquire_refresh_guard(&self) -> Result<Option<CredentialRefreshGuard>, AuthError> {
        let lock = File::create(self.0.with_extension("lock")).map_err(failed)?;
        let locked = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await.map_err(failed)?;
        Ok(Some(CredentialRefreshGuard::new(locked.map_err(failed)?)))
    }
}
