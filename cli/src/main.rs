//! The `oncely` command.

fn main() -> std::process::ExitCode {
    oncely::main_with(Vec::new())
}
