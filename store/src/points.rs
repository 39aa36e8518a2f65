//! Places where the fault harness may kill the process.

/// A step in creating or writing a store.
#[derive(Debug, Clone, Copy, PartialEq)]
// The harness names these together with the points in `oncely-tools`.
#[allow(clippy::enum_variant_names)]
pub enum Point {
    /// The file exists under a temporary name and is empty.
    StoreStaged,
    /// The first commit is synced, under the temporary name.
    StoreFilled,
    /// The file has its real name; the folder is not synced.
    StorePublished,
    /// A commit is synced and nobody has been told.
    StoreCommitted,
}

#[cfg(feature = "kill-points")]
impl Point {
    /// Every point.
    pub const ALL: [Self; 4] = [Self::StoreStaged, Self::StoreFilled, Self::StorePublished, Self::StoreCommitted];
}

/// Called at each point. Only the harness's own binary sets it.
#[cfg(feature = "kill-points")]
pub static ON_POINT: std::sync::OnceLock<fn(Point)> = std::sync::OnceLock::new();

impl Point {
    #[inline(always)]
    pub(crate) fn reach(self) {
        #[cfg(feature = "kill-points")]
        if let Some(hook) = ON_POINT.get() {
            hook(self);
        }
    }
}
