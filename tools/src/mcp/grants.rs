//! OAuth grants that need no person. rmcp's own signed grant would bring a second cryptography library.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use rmcp::transport::auth::{AuthorizationMetadata, StoredCredentials};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};

use super::OAuth;
use crate::{ToolError, net};

const PATIENCE: Duration = Duration::from_secs(30);
const ASSERTION_SECONDS: u64 = 300;

/// See [`OAuth::grant`].
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum Grant {
    /// The client's id and secret.
    ClientCredentials,
    /// The client's id, and an assertion signed with this P-256 key in PKCS #8 PEM.
    PrivateKey(String),
    /// An ID token, which a company's identity provider exchanges for access to the server.
    #[allow(missing_docs)]
    IdentityProvider { token_endpoint: String, client_id: String, id_token: String },
}

impl Grant {
    pub(super) fn secret(&self) -> Option<String> {
        match self {
            Self::ClientCredentials => None,
            Self::PrivateKey(secret) | Self::IdentityProvider { id_token: secret, .. } => Some(secret.clone()),
        }
    }

    pub(super) async fn redeem(
        &self,
        client: &OAuth,
        server: &AuthorizationMetadata,
        resource: &str,
        scopes: Vec<String>,
    ) -> Result<StoredCredentials, ToolError> {
        let id = client.client_id.as_deref().ok_or("an OAuth `grant` needs a `clientId`")?;
        let (issuer, now) =
            (server.issuer.as_ref().unwrap_or(&server.token_endpoint), SystemTime::UNIX_EPOCH.elapsed()?);
        let mut form = json!({"grant_type": "client_credentials", "resource": resource, "scope": scopes.join(" ")});
        match self {
            Self::ClientCredentials => {}
            Self::PrivateKey(pem) => {
                let claims = json!({"iss": id, "sub": id, "aud": issuer, "iat": now.as_secs(),
                    "exp": now.as_secs() + ASSERTION_SECONDS, "jti": now.as_nanos().to_string()});
                form["client_assertion_type"] = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer".into();
                form["client_assertion"] = signed(&claims, pem)?.into();
            }
            Self::IdentityProvider { token_endpoint, client_id, id_token } => {
                let exchange = json!({"grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
                    "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag", "audience": issuer,
                    "subject_token_type": "urn:ietf:params:oauth:token-type:id_token", "subject_token": id_token,
                    "client_id": client_id, "resource": resource, "scope": form["scope"]});
                let assertion = post(token_endpoint, exchange, None).await?["access_token"].take();
                form = json!({"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion});
            }
        }
        let methods = json!(server.additional_fields.get("token_endpoint_auth_methods_supported"));
        let takes_basic = methods.as_array().is_none_or(|methods| methods.contains(&"client_secret_basic".into()));
        let basic = client.client_secret.as_deref().filter(|_| takes_basic).map(|secret| (id, secret));
        if basic.is_none() {
            (form["client_id"], form["client_secret"]) = (id.into(), client.client_secret.clone().into());
        }
        let tokens = serde_json::from_value(post(&server.token_endpoint, form, basic).await?)?;
        Ok(StoredCredentials::new(id.into(), tokens, scopes, Some(now.as_secs())).with_issuer(Some(issuer.clone())))
    }
}

/// Fields that are null or empty are left out.
async fn post(endpoint: &str, mut form: Value, basic: Option<(&str, &str)>) -> Result<Value, ToolError> {
    let url = reqwest::Url::parse(endpoint)?;
    if url.scheme() != "https" && !url.host_str().is_some_and(net::is_loopback) {
        return Err(format!("its token endpoint {endpoint} is not https, so no credential was sent").into());
    }
    form.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null() && value != ""));
    let mut request = net::client([endpoint])?.build()?.post(endpoint).timeout(PATIENCE).form(&form);
    if let Some((id, secret)) = basic {
        request = request.basic_auth(id, Some(secret));
    }
    let response = request.send().await?;
    let (status, answer) = (response.status(), serde_json::from_slice::<Value>(&response.bytes().await?));
    match answer.unwrap_or_default() {
        answer if status.is_success() => Ok(answer),
        answer => Err(format!("{endpoint} gave no token ({status}): {}", answer["error"]).into()),
    }
}

/// A JWT, signed with ES256.
fn signed(claims: &Value, pem: &str) -> Result<String, ToolError> {
    let (random, der) = (SystemRandom::new(), PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok());
    let key = der
        .and_then(|der| {
            EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, der.secret_pkcs8_der(), &random).ok()
        })
        .ok_or("`privateKey` must be a P-256 key in PKCS #8 PEM")?;
    let text =
        [&json!({"alg": "ES256", "typ": "JWT"}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let signature = key.sign(&random, text.join(".").as_bytes()).map_err(|_| "the assertion cannot be signed")?;
    Ok(format!("{}.{}", text.join("."), BASE64_URL_SAFE_NO_PAD.encode(signature)))
}
