//! Exporting spans over OTLP. They hold names, counts and times, and no content.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// Sends what is left when it is dropped.
pub(crate) struct Exporter(SdkTracerProvider);

impl Exporter {
    /// Only if the environment names a collector.
    pub(crate) fn start() -> Option<Self> {
        let address = ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok())?;
        // This chooses the cryptography that the exporter's own client needs.
        oncely_tools::net::client([address.as_str()]).ok();
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build();
        let exporter = exporter.inspect_err(|error| crate::text::say(format_args!("no telemetry: {error}"))).ok()?;
        let provider = SdkTracerProvider::builder()
            .with_resource(Resource::builder().with_service_name("oncely").build())
            .with_batch_exporter(exporter)
            .build();
        // Libraries' spans may hold content.
        let ours = Targets::new().with_target("oncely", LevelFilter::DEBUG);
        tracing_subscriber::registry()
            .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("oncely")))
            .with(ours)
            .try_init()
            .ok()?;
        Some(Self(provider))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.0.shutdown().ok();
    }
}
