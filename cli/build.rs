//! Has the linker put the functions of a usual run side by side. Scattered among the rest, they would bring most of
//! the executable into memory.

fn main() {
    let variable = |name| std::env::var(name).unwrap_or_default();
    // Only the default linkers are known to take the script.
    let has_own_linker = !variable("RUSTC_LINKER").is_empty() || variable("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if variable("PROFILE") == "release" && variable("CARGO_CFG_TARGET_OS") == "linux" && !has_own_linker {
        println!("cargo::rustc-link-arg-bins=-T{}/hot.ld", variable("CARGO_MANIFEST_DIR"));
        // The unwinder, so that there is one library less to load.
        if variable("CARGO_CFG_TARGET_ENV") == "gnu" {
            println!("cargo::rustc-link-arg-bins=-Wl,--whole-archive,-lgcc_eh,--no-whole-archive");
        }
    }
    println!("cargo::rerun-if-changed=hot.ld");
}
