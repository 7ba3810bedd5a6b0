//! The `rowire` program.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut args = env::args_os();
    let called_as = args.next();
    let program = env::current_exe().map(Into::into).ok().or(called_as);
    rowire_cli::main(program.into_iter().collect(), args).into()
}
