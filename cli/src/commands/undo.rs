//! `oncely undo`.

use clap::Args;

use crate::config::Home;
use crate::controller::{Controller, Target};
use crate::reader::Reader;
use crate::undo::{self, Scope};
use crate::{Error, Result, places, text};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("scope").required(true))]
pub(crate) struct Undo {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// Put back the files that this call changed
    #[arg(long, value_name = "KEY", group = "scope")]
    call: Option<String>,
    /// Put back the files that this call and all later ones changed
    #[arg(long, value_name = "KEY", group = "scope")]
    since: Option<String>,
    /// Put back every file that the session changed
    #[arg(long, group = "scope")]
    all: bool,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
    /// Also put back files that something else has changed since. That can be undone too
    #[arg(long)]
    force: bool,
}

impl Undo {
    pub(super) async fn run(self, home: Home) -> Result<()> {
        let place = places::find(&home, self.session.as_deref())?;
        let scope = self.call.map(Scope::Call).or(self.since.map(Scope::Since)).unwrap_or(Scope::After(0));
        if self.dry_run {
            let reader = Reader::open(&place)?;
            let preview = undo::plan(&reader, &scope, self.force)?.preview(&reader.state()?.header.cwd);
            return text::print(text::safe(if preview.is_empty() { "Nothing to undo.\n" } else { &preview }));
        }
        let controller = Controller::open(home, Target::Existing(place), None).await?;
        let undone = async {
            controller.configure_for_winding_down().await?;
            controller.undo(&scope, self.force).await
        }
        .await;
        controller.close().await;
        let (report, _, failures) = undone?;
        text::print(text::safe(&report))?;
        if failures == 0 {
            Ok(())
        } else {
            Err(Error::Failed(format!("{} not put back", text::count(failures, "file"))))
        }
    }
}
