//! Places where the fault harness may kill the process. Without the `kill-points` feature they compile to nothing.

macro_rules! points {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A step in running or recovering a call.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Point { $($(#[$doc])* $name,)* }

        #[cfg(feature = "kill-points")]
        impl Point {
            /// Every point.
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

points! {
    /// The prompt is known and not yet queued for commit.
    BeforePromptCommit,
    /// The prompt is on disk.
    AfterPromptCommit,
    /// A part of the model's reply has arrived.
    MidStream,
    /// The call is prepared and its intent is not yet queued for commit.
    BeforeIntentCommit,
    /// The intent is on disk and the effect has not started.
    AfterIntentCommit,
    /// A step has had its effect and its result is not yet queued for commit.
    BeforeStepCommit,
    /// A step's result is on disk.
    AfterStepCommit,
    /// The tool has finished and its outcome is not yet queued for commit.
    BeforeOutcomeCommit,
    /// The outcome is on disk and the evidence is not yet deleted.
    AfterOutcomeCommit,
    /// The run's end is on disk and the answer has not been delivered.
    AfterRunEndCommit,
    /// Recovery's own first record is on disk.
    RecoveryBegun,
    /// Recovery has the evidence and has not acted on it.
    EvidenceGathered,
    /// The keeper has the call's lock and not its command.
    LockHandedOver,
    /// The keeper has the command.
    Armed,
    /// The keeper has been told to go.
    GoSent,
    /// In the keeper: the command has ended and there is no receipt yet.
    BeforeReceipt,
    /// In the keeper: the receipt is written and the engine has not been told.
    AfterReceipt,
    /// A part of the command's spool is deleted.
    MidSpoolDeletion,
    /// The target's folders exist.
    FoldersCreated,
    /// The staged file exists and is empty.
    FileStaged,
    /// The staged file is written and not synced.
    FileWritten,
    /// The staged file is synced.
    FileSynced,
    /// The rename is announced in the marker and not done.
    BeforeRename,
    /// The rename is done and the marker does not say so.
    AfterRename,
    /// The marker says so and the folder is not synced.
    BeforeFolderSync,
}

/// Called at each point. Only the harness's own binary sets it.
#[cfg(feature = "kill-points")]
pub static ON_POINT: std::sync::OnceLock<fn(Point)> = std::sync::OnceLock::new();

impl Point {
    /// Marks that execution has come to this point.
    #[inline(always)]
    pub fn reach(self) {
        #[cfg(feature = "kill-points")]
        if let Some(hook) = ON_POINT.get() {
            hook(self);
        }
    }
}
